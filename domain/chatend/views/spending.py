"""What a session's provider calls have used and cost."""

from copy import copy

from kcode_session_history.domain.chatend.cost import UsageTotals
from kcode_session_history.domain.chatend.events import Event, ProviderReceipt
from kcode_session_history.domain.chatend.ledger import Ledger, View


class Spending(View):
    """The sums over a session's receipts."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._totals = UsageTotals()
        self._uncounted: list[Event] = []  # The oldest is last.

    def apply(self, events: list[Event]) -> None:
        """Set the new receipts aside. Counting them calls the user's estimator, which may raise."""
        self._uncounted[:0] = (it for it in reversed(events) if type(it.kind) is ProviderReceipt)

    def totals(self) -> UsageTotals:
        """Return the sums. Each receipt is priced once."""
        while self._uncounted:
            totals = copy(self._totals)  # A branch may share the old ones.
            totals.add(self._uncounted[-1:], self.ledger.pricing)
            self._totals, self._uncounted[-1:] = totals, []
        return self._totals
