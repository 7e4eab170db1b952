"""The providers' message formats, with one module for each."""
