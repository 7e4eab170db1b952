"""What a provider counted beyond our estimate, and how much of that goes with each box."""

from typing import NamedTuple

from kcode_session_history.domain.chatend.events import ProviderReceipt
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.tokens import ESTIMATED_BYTES_PER_TOKEN
from kcode_session_history.domain.messages.entries import Weight

SENT_AT = "event-"
"""What starts the `manifest_hash` of our own receipts. The last event that was sent follows."""


class Surplus(NamedTuple):
    """It is in bytes of text, like every size in a fit."""

    fixed: int = 0
    """The part that no fit can remove, such as the tools' definitions."""
    in_content: int = 0
    """The part that is blamed on what was sent: on its media, or else on its text."""
    sent: Weight = Weight()
    sent_at: EventId = 0

    @classmethod
    def of(cls, ledger: Ledger, size: int, sent: Weight, limit: int) -> "Surplus":
        """Divide a surplus, so that one long PDF does not fill the window for ever."""
        fixed = min(size, limit * ESTIMATED_BYTES_PER_TOKEN // 2)
        if fixed == size or ledger.anchor is None:
            return cls(size)
        named = ledger.anchor.manifest_hash.removeprefix(SENT_AT)
        is_ours = named != ledger.anchor.manifest_hash and named.isdecimal() and len(named) < 20
        sent_at = int(named) if is_ours else ledger.in_force[ProviderReceipt]
        return cls(fixed, size - fixed, sent, sent_at)

    def share(self, weight: Weight) -> int:
        """Return the part that goes with some of what was sent."""
        if self.sent.media:
            return self.in_content * min(weight.media, self.sent.media) // self.sent.media
        return self.in_content * min(weight.size, self.sent.size) // max(self.sent.size, 1)
