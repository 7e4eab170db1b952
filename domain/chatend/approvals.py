"""Tool calls that wait for a person's approval."""

from typing import Literal, TypeAlias, cast

from kcode_session_history.domain.chatend.custom import CustomEvent
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.events import Event, EventKind, ToolCompleted
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.chatend.ledger import Ledger, View
from kcode_session_history.domain.chatend.tool_calls import completion_of
from kcode_session_history.domain.checks import require_text
from kcode_session_history.domain.errors import ConflictError
from kcode_session_history.domain.machines import ToolCallMachine, advance

ToolCallStatus: TypeAlias = Literal["running", "awaiting_approval", "approved"]


class ToolCallMoved(CustomEvent, label="session-history.tool-call"):
    """An open tool call has a new status."""

    call_id: str
    status: ToolCallStatus


class ApprovalStatuses(View):
    """The status of each open call."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._statuses: dict[str | None, ToolCallStatus] = {}

    def apply(self, events: list[Event]) -> None:
        """Follow the new events."""
        for event in events:
            if type(event.kind) is ToolCompleted:
                self._statuses.pop(event.kind.invocation_id, None)
            elif moved := ToolCallMoved.found_in(event.kind):
                self._statuses[moved.call_id] = moved.status

    def of(self, call_id: str | None) -> ToolCallStatus:
        """Return an open call's status."""
        return self._statuses.get(call_id, "running")


def next_status(draft: Draft, call_id: str, trigger: str) -> str:
    """Ask the machine where a trigger takes an open call, or raise."""
    if require_text(call_id, "call_id") not in draft.calls.identified:
        raise ConflictError(
            f"tool call {call_id!r:.80} is not open: it was never made, or has its result"
        )
    status = draft.view(ApprovalStatuses).of(call_id)
    if (following := advance(ToolCallMachine, status, trigger)) is None:
        raise ConflictError(f"cannot {trigger} for tool call {call_id!r:.80}: it is {status}")
    return following


def move(draft: Draft, call_id: str, trigger: str) -> EventId | None:
    """Move a call to its next status. If it has that already, add nothing."""
    status = cast(ToolCallStatus, next_status(draft, call_id, trigger))
    if status == draft.view(ApprovalStatuses).of(call_id):
        return None
    return draft.add(ToolCallMoved(call_id=call_id, status=status))


def record(draft: Draft, kind: EventKind | CustomEvent) -> EventId:
    """Add any event, unless it is the result of a call that still awaits approval."""
    if isinstance(kind, ToolCompleted) and kind.invocation_id in draft.calls.identified:
        next_status(draft, kind.invocation_id, "add_result")
    return draft.add(kind)


def deny(draft: Draft, call_id: str, reason: str) -> EventId:
    """Close a call that has not started with an error, which the model is shown as its result."""
    next_status(draft, call_id, "deny")
    because = f": {reason}" if require_text(reason, "reason").strip() else "."
    outcome = {"ok": False, "denied": True, "result": f"This call was denied{because}"}
    return draft.add(completion_of(draft.calls.identified[call_id], outcome))


def repair(draft: Draft, *, is_final: bool) -> None:
    """Close the calls that may have been cut short. At a session's end, deny the others too."""
    for completion in draft.calls.repairs():
        call_id = completion.invocation_id
        if advance(ToolCallMachine, draft.view(ApprovalStatuses).of(call_id), "repair"):
            draft.add(completion)
        elif is_final and call_id is not None:
            deny(draft, call_id, "the session ended before it could run")
