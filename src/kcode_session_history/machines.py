"""The state machines, which state every rule of what a session may do next.

Each is a `statemachine.StateMachine`, so `format(LifecycleMachine, "mermaid")` draws it.
"""

from kcode_session_history.domain.machines import (
    MACHINES,
    BoxMachine,
    CommandMachine,
    CompletionMachine,
    LifecycleMachine,
    LogMachine,
    StopMachine,
    ToolCallMachine,
    advance,
    facts_of,
)

__all__ = [
    "MACHINES",
    "BoxMachine",
    "CommandMachine",
    "CompletionMachine",
    "LifecycleMachine",
    "LogMachine",
    "StopMachine",
    "ToolCallMachine",
    "advance",
    "facts_of",
]
