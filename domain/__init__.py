"""Aggregates, events, state machines and the projection. No I/O and no clock."""
