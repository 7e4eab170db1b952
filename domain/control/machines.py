"""The legal transitions of a session and of a command. No other code decides them.

Guards are facts that the caller works out and passes in. Where a trigger has two transitions
from one state, the first whose guard holds is taken.
"""

from statemachine import State

from kcode_session_history.domain.machines import Machine


class LifecycleMachine(Machine):
    """A session, from its start to its archive."""

    facts = ("autonomous", "due", "lane_free", "may_retry", "may_requeue")

    new = State(initial=True)
    active = State()
    ingress_pending = State()
    ingress_in_progress = State()
    ingress_failed = State()
    completed = State("Complete", value="complete", final=True)

    start = new.to(active)
    enqueue_ingress = new.to(ingress_pending)
    accept_input = active.to.itself()
    request_ingress = active.to(ingress_pending)
    start_ingress = ingress_pending.to(ingress_in_progress, cond=["due", "lane_free"])
    fail_ingress = (
        ingress_in_progress.to(ingress_pending, cond="may_retry")
        | ingress_in_progress.to(ingress_failed)
    )  # fmt: skip
    release_ingress = (
        ingress_in_progress.to(ingress_pending, cond="may_requeue")
        | ingress_in_progress.to(ingress_failed)
    )  # fmt: skip
    retry_ingress = ingress_failed.to(ingress_pending)
    complete = active.to(completed, cond="autonomous") | ingress_in_progress.to(completed)


class CommandMachine(Machine):
    """A command, from its arrival to its outcome."""

    facts = ("is_head", "abandoned")

    pending = State(initial=True)
    processing = State()
    completed = State("Complete", value="complete", final=True)

    claim = pending.to(processing, cond="is_head") | processing.to.itself(cond="abandoned")
    release = processing.to(pending)
    complete = processing.to(completed)
