"""Loads and saves the aggregates, in progress or archived."""
