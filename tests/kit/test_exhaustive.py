import pytest

from kcode_session_history import ConflictError, RetryPolicy
from kcode_session_history.domain.control import lifecycle
from kcode_session_history.testing import check_machines

SHOWN = ("hydrated", "dehydrated", "summarized")

# (state, trigger): the targets, each with the facts that it needs. The first that fits is taken.
LEGAL = {
    "lifecycle": {
        ("new", "start"): [("active", "")],
        ("new", "enqueue_ingress"): [("ingress_pending", "")],
        ("active", "accept_input"): [("active", "")],
        ("active", "request_ingress"): [("ingress_pending", "")],
        ("active", "complete"): [("complete", "autonomous")],
        ("ingress_pending", "start_ingress"): [("ingress_in_progress", "due lane_free")],
        ("ingress_in_progress", "fail_ingress"): [
            ("ingress_pending", "may_retry"),
            ("ingress_failed", ""),
        ],
        ("ingress_in_progress", "release_ingress"): [
            ("ingress_pending", "may_requeue"),
            ("ingress_failed", ""),
        ],
        ("ingress_in_progress", "complete"): [("complete", "")],
        ("ingress_failed", "retry_ingress"): [("ingress_pending", "")],
    },
    "command": {
        ("pending", "claim"): [("processing", "is_head")],
        ("processing", "claim"): [("processing", "abandoned")],
        ("processing", "release"): [("pending", "")],
        ("processing", "complete"): [("complete", "")],
    },
    "box": {
        (state, trigger): [(target, "")]
        for state in SHOWN
        for trigger, target in {
            "update": state,
            "rename": state,
            "rehydrate": "hydrated",
            "dehydrate": "dehydrated",
            "summarize": "summarized",
            "retire": "retired",
        }.items()
    },
}


@pytest.mark.parametrize("machine", LEGAL)
def test_only_the_listed_transitions_pass(machine):
    cases = check_machines().cases[machine]
    assert {(case.state, case.trigger) for case in cases if case.target} == LEGAL[machine].keys()
    for case in cases:
        rows = LEGAL[machine].get((case.state, case.trigger), [])
        fitting = (target for target, facts in rows if case.facts >= set(facts.split()))
        assert case.target == next(fitting, None), case


@pytest.mark.parametrize("attempts", [1, 2, 5])
def test_failures_and_deaths_cannot_repeat_for_ever(attempts):
    assert check_machines(RetryPolicy(max_attempts=attempts)).most_attempts == attempts**2


@pytest.mark.parametrize(
    ("decision", "forgotten", "complaint"),
    [
        ("requeue_interrupted", "ingress_interruptions", "repeat for ever"),
        ("release_ingress", "ingress_failure_count", "forgets a failure"),
    ],
)
def test_a_count_that_is_forgotten_is_found(monkeypatch, decision, forgotten, complaint):
    decide = getattr(lifecycle, decision)
    monkeypatch.setattr(lifecycle, decision, lambda *args: decide(*args).changed(**{forgotten: 0}))
    with pytest.raises(AssertionError, match=complaint):
        check_machines()


def test_a_dead_end_is_found(monkeypatch):
    def refuse(*_):
        raise ConflictError("no retries")

    monkeypatch.setattr(lifecycle, "retry_ingress", refuse)
    with pytest.raises(AssertionError, match=r"complete cannot be reached from .*ingress_failed"):
        check_machines()


def test_a_way_out_of_complete_is_found(monkeypatch):
    monkeypatch.setattr(lifecycle, "retry_ingress", lambda record, *_: record)
    with pytest.raises(AssertionError, match="complete leads on"):
        check_machines()
