"""The file store, in the formats of the Rust implementation."""
