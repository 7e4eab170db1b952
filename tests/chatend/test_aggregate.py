"""Decide and evolve, with no store."""

from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.projection import shown_body
from kcode_session_history.domain.chatend.views.rendered_text import RenderedText
from tests.chatend.support import METADATA, NOW, USER


def test_a_draft_sees_its_own_events_and_leaves_the_ledger_alone():
    ledger = Ledger(METADATA)
    draft = Draft(ledger, NOW)
    box = draft.create_box("a", USER, "old")
    assert (draft.box(box).name, draft.box(box).phase) == ("a", "hydrated")
    assert [draft.update_box(box, text) for text in ("new", "new", "old")] == [2, None, 3]
    assert draft.box(box).name == "a"
    assert ledger.events == []
    assert shown_body(ledger.apply(draft.events).box(box)) == "old"


def test_a_branch_leaves_the_views_of_its_ledger_alone():
    ledger = Ledger(METADATA)
    before = ledger.view(RenderedText).render(NOW)
    draft = Draft(ledger, NOW)
    draft.create_box("a", USER, "only in the branch")
    assert "only in the branch" in ledger.branch(draft.events).view(RenderedText).render(NOW)
    assert ledger.view(RenderedText).render(NOW) == before


def test_the_footer_can_be_worked_out_for_a_body_of_another_size():
    text = Ledger(METADATA).view(RenderedText)
    now, grown = text.footer(NOW), text.footer(NOW, growth=40)
    assert (now.context_bytes, grown.context_bytes) == (len(now.text), len(grown.text) + 40)
    assert grown.estimated_tokens == now.estimated_tokens + 10
