"""Tracks the tool calls that have begun and not ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kcode_session_history.domain.chatend.events import ToolCompleted, ToolInvoked
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.errors import ConflictError

MESSAGE_TOOL = "provider-messages"
"""The `tool_instance` of the tool events, and of the result boxes, that messages make."""

_WRAPPER = "call_ktool"


@dataclass(slots=True)
class OpenCalls:
    """The unfinished calls: those with an ID by that ID, and the others oldest first."""

    identified: dict[str, ToolInvoked] = field(default_factory=dict)
    anonymous: list[ToolInvoked] = field(default_factory=list)
    _opened_at: dict[int, EventId] = field(default_factory=dict)

    def copy(self) -> "OpenCalls":
        """Return a tracker that changes on its own."""
        return OpenCalls(self.identified.copy(), self.anonymous.copy(), self._opened_at.copy())

    def all(self) -> list[ToolInvoked]:
        """List every unfinished call."""
        return [*self.identified.values(), *self.anonymous]

    def event_ids(self) -> list[EventId]:
        """List the events that opened them."""
        return [self._opened_at[id(call)] for call in self.all()]

    def refusal(self, kind: ToolInvoked | ToolCompleted) -> ConflictError | None:
        """Say why an event does not match the open calls, if it does not."""
        call_id = kind.invocation_id
        if isinstance(kind, ToolInvoked):
            if call_id in self.identified:
                return ConflictError(f"tool call {call_id!r} is already open")
        elif call_id is not None:
            call = self.identified.get(call_id)
            if call is None:
                return ConflictError(f"tool call {call_id!r} is not open")
            if (call.tool_name, call.tool_instance) != (kind.tool_name, kind.tool_instance):
                return ConflictError(
                    f"tool call {call_id!r} went to {call.tool_name!r} ({call.tool_instance!r})"
                )
        elif kind.tool_name != _WRAPPER and all(
            call.tool_name != kind.tool_name for call in self.anonymous
        ):
            return ConflictError(f"no call to {kind.tool_name!r} without an ID is open")
        return None

    def track(self, kind: ToolInvoked | ToolCompleted, event_id: EventId = 0) -> None:
        """Open or close calls. An event that does not match is ignored, as replay requires."""
        if self.refusal(kind):
            return
        if isinstance(kind, ToolInvoked):
            if not (self.identified or self.anonymous):
                self._opened_at.clear()
            self._opened_at[id(kind)] = event_id
            if kind.invocation_id is None:
                self.anonymous.append(kind)
            else:
                self.identified[kind.invocation_id] = kind
        elif kind.invocation_id is not None:
            del self.identified[kind.invocation_id]
        elif kind.tool_name == _WRAPPER:
            del self.anonymous[-1:]
        else:
            self.anonymous = [call for call in self.anonymous if call.tool_name != kind.tool_name]

    def repairs(self) -> list[ToolCompleted]:
        """Return the completions that close every open call, in the order that Rust writes them."""
        identified = (self.identified[key] for key in sorted(self.identified, reverse=True))
        return [_interrupted(call) for call in (*identified, *reversed(self.anonymous))]


def completion_of(call: ToolInvoked, outcome: Mapping[str, object]) -> ToolCompleted:
    """Return the event that closes a call."""
    return ToolCompleted(
        tool_instance=call.tool_instance,
        tool_name=call.tool_name,
        outcome=outcome,
        invocation_id=call.invocation_id,
    )


def _interrupted(call: ToolInvoked) -> ToolCompleted:
    anonymous = call.invocation_id is None
    return ToolCompleted(
        tool_instance=_WRAPPER if anonymous else call.tool_instance,
        tool_name=_WRAPPER if anonymous else call.tool_name,
        invocation_id=call.invocation_id,
        outcome={
            "ok": False,
            "recovered": True,
            "result": f"The call to {call.tool_name} was cut short, and its result is unknown.",
        },
    )
