"""Time and IDs that a test controls."""

from datetime import UTC, datetime, timedelta
from itertools import count
from uuid import NAMESPACE_OID, UUID, uuid5


class FakeClock:
    """A clock that moves only when it is told to. Pass it as `clock`."""

    def __init__(self, start: datetime = datetime(2027, 1, 1, tzinfo=UTC)) -> None:
        self.now = start

    def __call__(self) -> datetime:
        """Return the current fake time."""
        return self.now

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock. A negative amount moves it backwards."""
        self.now += seconds if isinstance(seconds, timedelta) else timedelta(seconds=seconds)


class RepeatableIds:
    """Generates unordered UUIDs that are the same in every run. Pass it as `ids`.

    Histories that share a store must share one of these, or have different seeds.
    """

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._numbers = count()

    def __call__(self) -> UUID:
        """Return the next ID."""
        return UUID(int=uuid5(NAMESPACE_OID, f"{self._seed}.{next(self._numbers)}").int, version=4)
