"""Token estimates: four bytes a token, calibrated by what the provider last counted."""

from kcode_session_history.domain.chatend.events import Event, InferenceSubmitted
from kcode_session_history.domain.chatend.ledger import Ledger, View
from kcode_session_history.domain.chatend.metadata import SessionKind, SessionMetadata
from kcode_session_history.domain.errors import InvalidInputError

ESTIMATED_BYTES_PER_TOKEN = 4
"""The UTF-8 bytes that the raw estimate takes for one token."""


LIVE_PERCENT = 70
INGRESS_START_PERCENT = 75
INGRESS_PERCENT = 100

_INGRESS_KINDS = (SessionKind.HISTORY_INGRESS.name, SessionKind.AUDIO_INGRESS.name)


class Submissions(View):
    """The estimate of each submitted inference, which only receipts without a size need."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.tokens: dict[str, int] = {}

    def apply(self, events: list[Event]) -> None:
        """Note the new submissions, by their manifest's hash."""
        for kind in (it.kind for it in events if type(it.kind) is InferenceSubmitted):
            raw = kind.raw_estimated_input_tokens
            self.tokens[kind.manifest_hash] = kind.estimated_input_tokens if raw is None else raw


def context_limit(metadata: SessionMetadata, percent: int | None = None) -> int:
    """Return a share of the context size: by default, the limit of this kind of session."""
    if percent is None:
        is_ingress = metadata.kind.name in _INGRESS_KINDS and not metadata.kind.is_other
        percent = INGRESS_PERCENT if is_ingress else LIVE_PERCENT
    return metadata.effective_context_tokens * percent // 100


def byte_length(text: str) -> int:
    """Measure text in UTF-8."""
    return len(text) if text.isascii() else len(text.encode())


def raw_tokens(size: int) -> int:
    """Estimate the tokens in `size` bytes, rounding up."""
    return -(-size // ESTIMATED_BYTES_PER_TOKEN)


def estimate_tokens(text: str) -> int:
    """Estimate a text's tokens: its UTF-8 bytes divided by four, rounded up."""
    # Not `require_text`: text that is too large to store can still be measured.
    if not isinstance(text, str):
        raise InvalidInputError(f"text must be text, not {type(text).__name__}")
    try:
        return raw_tokens(byte_length(text))
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"text has a lone surrogate at index {error.start}") from None


def calibrated_tokens(ledger: Ledger, size: int) -> int:
    """Estimate a context of `size` bytes from the newest receipt that counted its input."""
    anchor = ledger.anchor
    if anchor is None or anchor.input_tokens is None:
        return raw_tokens(size)
    if anchor.context_bytes is not None:
        growth = size - anchor.context_bytes
        # Rounded toward zero, which for a negative number is up.
        change = raw_tokens(growth) if growth < 0 else growth // ESTIMATED_BYTES_PER_TOKEN
    else:
        raw_then = anchor.raw_context_tokens
        if raw_then is None:
            raw_then = ledger.view(Submissions).tokens.get(anchor.manifest_hash)
        if raw_then is None:
            return raw_tokens(size)
        change = raw_tokens(size) - raw_then
    return max(0, anchor.input_tokens + change)
