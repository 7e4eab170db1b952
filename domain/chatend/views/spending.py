"""What a session's provider calls have used and cost."""

from copy import copy
from typing import ClassVar

from kcode_session_history.domain.chatend.cost import Pricing, UsageTotals
from kcode_session_history.domain.chatend.events import Event, ProviderReceipt
from kcode_session_history.domain.chatend.ledger import Ledger, View

_OWN_PRICES = Pricing()


class Spending(View):
    """The sums over a session's receipts, at the prices that they carry."""

    SAVED: ClassVar = {"_totals": UsageTotals}

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._totals = UsageTotals()

    def apply(self, events: list[Event]) -> None:
        """Count the new receipts."""
        if receipts := [it for it in events if type(it.kind) is ProviderReceipt]:
            self._totals = copy(self._totals)  # A branch may share the old ones.
            self._totals.add(receipts, _OWN_PRICES)

    def totals(self) -> UsageTotals:
        """Return the sums. If there is an estimator, it prices the other receipts."""
        if self._totals.unpriced_calls and self.ledger.pricing.estimator:
            return self.ledger.view(Estimates).totals()
        return self._totals


class Estimates(View):
    """The same sums with the user's estimator. It may differ next time, so they are not saved."""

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
