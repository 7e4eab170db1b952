"""Time and IDs that a test controls."""

from datetime import UTC, datetime, timedelta


class FakeClock:
    """A clock that moves only when it is told to. Pass it as `clock`."""

    def __init__(self, start: datetime = datetime(2027, 1, 1, tzinfo=UTC)) -> None:
        self.now = start

    def __call__(self) -> datetime:
        """Give the time."""
        return self.now

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock, backwards too."""
        self.now += seconds if isinstance(seconds, timedelta) else timedelta(seconds=seconds)
