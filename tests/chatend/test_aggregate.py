"""Decide and evolve, with no store."""

from kcode_session_history.domain.chatend.aggregate import Aggregate
from kcode_session_history.domain.chatend.cost import Pricing
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.projection import shown_body
from tests.chatend.support import METADATA, NOW, USER


def test_a_draft_sees_its_own_events_and_leaves_the_ledger_alone():
    aggregate = Aggregate(METADATA, Pricing())
    draft = Draft(aggregate.ledger, NOW)
    box = draft.create_box("a", USER, "old")
    assert (draft.box(box).name, draft.box(box).phase) == ("a", "hydrated")
    assert [draft.update_box(box, text) for text in ("new", "new", "old")] == [2, None, 3]
    assert draft.box(box).name == "a"
    assert aggregate.ledger.events == []
    assert shown_body(aggregate.apply(draft.events).ledger.box(box)) == "old"


def test_a_branch_shares_no_derived_cache():
    aggregate = Aggregate(METADATA, Pricing())
    aggregate.derived[str] = "of the trunk"
    assert aggregate.branch([]).derived == {}


def test_the_footer_can_be_worked_out_for_a_body_of_another_size():
    aggregate = Aggregate(METADATA, Pricing())
    now, grown = aggregate.footer(NOW), aggregate.footer(NOW, growth=40)
    assert (now.context_bytes, grown.context_bytes) == (len(now.text), len(grown.text) + 40)
    assert grown.estimated_tokens == now.estimated_tokens + 10
