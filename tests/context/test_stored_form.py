"""Media, streaming, approvals and compaction store nothing that Rust would refuse."""

import json
from pathlib import Path

from tests.context.support import ANTHROPIC, call, result, said, screenshot, user
from tests.waiting import eventually

ROOT = Path(__file__).parents[2]
RUST_KINDS = {
    ("box_created", "user-message"),
    ("box_created", "kennedy-message"),
    ("box_created", "tool-result"),
    ("box_dehydrated", "kennedy-tool-call"),
    ("note", "system-message"),
    ("pending_allocated", "pending-object"),
    ("provider_receipt", "system-message"),
    ("tool_completed", "tool-error"),
    ("tool_completed", "tool-result"),
    ("tool_invoked", "kennedy-tool-call"),
}


def test_only_rusts_event_types_are_written_and_each_note_is_documented(history, session):
    session.add_messages([user("Tidy up."), call(ANTHROPIC, "c1")], format=ANTHROPIC)
    session.add_messages([result(ANTHROPIC, "c1", "word " * 4000), screenshot(1)], format=ANTHROPIC)
    with session.streaming_reply(format=ANTHROPIC) as draft:
        draft.write("Next,")
        eventually(lambda: session.state.draft)
        draft.finish([call(ANTHROPIC, "c2")])
    session.request_approval("c2")
    session.deny("c2")
    session.add_messages([said("Very well."), user("Thanks.")], format=ANTHROPIC)
    assert session.fit(4000, format=ANTHROPIC).dehydrated
    session.compact(keep_tokens=0, format=ANTHROPIC)
    session.undo_compaction()
    session.record_usage({"input_tokens": 10, "output_tokens": 1}, model="gpt-5")

    stored = [
        (json.loads(it["text"])["kind"], it["role"]) for it in history.stored_events(session.id)
    ]
    assert {(kind["type"], role) for kind, role in stored} == RUST_KINDS
    labels = {kind["label"] for kind, _ in stored if kind["type"] == "note"}
    page = (ROOT / "docs/file-format.md").read_text()
    assert len(labels) == 6
    assert [label for label in labels if f"`{label}`" not in page] == []
