"""The tool calls that have no result yet, with their real arguments."""

from dataclasses import dataclass
from typing import Any

from kcode_session_history.domain.chatend.approvals import ApprovalStatuses, ToolCallStatus
from kcode_session_history.domain.chatend.events import ToolInvoked, box_named_in
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.tool_calls import MESSAGE_TOOL
from kcode_session_history.domain.json_values import thaw
from kcode_session_history.domain.messages.parts import Call, parse_object
from kcode_session_history.domain.messages.unpacking import message_of


@dataclass(frozen=True, slots=True)
class ToolCall:
    """An open tool call. `arguments` is a dict, or text if the model sent no JSON object."""

    id: str
    """It is empty for a call that was recorded with no `invocation_id`."""
    name: str
    arguments: Any
    status: ToolCallStatus


def open_calls(ledger: Ledger) -> list[ToolCall]:
    """List the open calls, oldest first."""
    status = ledger.view(ApprovalStatuses).of
    return [
        ToolCall(
            call.invocation_id or "",
            call.tool_name,
            _arguments(ledger, call),
            status(call.invocation_id),
        )
        for call in ledger.calls.all()
    ]


def _arguments(ledger: Ledger, call: ToolInvoked) -> Any:
    is_message = call.tool_instance == MESSAGE_TOOL
    box = ledger.boxes.get(box_named_in(call.arguments) or 0) if is_message else None
    message = message_of(ledger, box) if box else None
    for part in message.parts if message else ():
        if message and isinstance(part, Call) and part.id == call.invocation_id:
            if part.arguments is None:  # A built-in tool's whole item says what to do.
                return thaw(message.item)
            if not isinstance(part.arguments, str) or part.freeform:
                return thaw(part.arguments)
            parsed = parse_object(part.arguments or "{}")
            return part.arguments if parsed is None else parsed
    return thaw(call.arguments)
