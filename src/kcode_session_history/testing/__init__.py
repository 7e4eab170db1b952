"""Tools for testing code that uses this library."""

from kcode_session_history.testing.clock import FakeClock

__all__ = ["FakeClock"]
