"""The legal transitions of a box.

An update or a rename leaves a box as it is shown. Any active box can be shown in any way, again
too. A retired box takes nothing more.
"""

from statemachine import State

from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.errors import ConflictError
from kcode_session_history.domain.machines import Machine, advance


class BoxMachine(Machine):
    """The life of a box."""

    hydrated = State(initial=True)
    dehydrated = State()
    summarized = State()
    retired = State(final=True)

    update = hydrated.to.itself() | dehydrated.to.itself() | summarized.to.itself()
    rename = hydrated.to.itself() | dehydrated.to.itself() | summarized.to.itself()
    dehydrate = dehydrated.from_(hydrated, dehydrated, summarized)
    summarize = summarized.from_(hydrated, dehydrated, summarized)
    rehydrate = hydrated.from_(hydrated, dehydrated, summarized)
    retire = retired.from_(hydrated, dehydrated, summarized)


def next_phase(box_id: BoxId, phase: str, trigger: str) -> str:
    """Give a box's phase after a trigger, or refuse the trigger."""
    following = advance(BoxMachine, phase, trigger)
    if following is None:
        raise ConflictError(f"cannot {trigger} box {box_id}: it is {phase}")
    return following
