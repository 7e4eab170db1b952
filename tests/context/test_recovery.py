"""What a crash or a salvage leaves behind never makes a request wrong."""

from base64 import b64encode

import pytest

from kcode_session_history import ConflictError, SessionHistory
from kcode_session_history.maintenance import salvage
from kcode_session_history.testing import check_request
from tests.waiting import eventually

CHAT = "openai-chat"


def test_a_dead_writers_text_comes_before_the_next_message(open_history):
    dead = open_history()
    session = dead.create_session(effective_context_tokens=1000)
    with pytest.raises(ConflictError), session.streaming_reply(format=CHAT) as draft:
        draft.write("Half a reply")
        eventually(lambda: session.state.draft)
        dead.close()

    later = open_history().open_session(session.id)
    (box_id,) = later.add_messages([{"role": "user", "content": "Go on"}], format=CHAT)
    assert [it["content"] for it in later.state.messages(CHAT)] == ["Half a reply", "Go on"]
    assert later.state.boxes[box_id].name == "User message"


def test_media_that_salvage_has_emptied_is_named_and_not_sent(tmp_path):
    url = f"data:image/png;base64,{b64encode(bytes(100_000)).decode()}"
    parts = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": url}}]
    with SessionHistory.open(tmp_path) as history:
        session = history.create_session(effective_context_tokens=100_000)
        session.add_messages([{"role": "user", "content": parts}], format=CHAT)
    next(tmp_path.rglob("*.pending-object")).unlink()
    salvage(tmp_path)
    with SessionHistory.open(tmp_path) as history:
        request = history.open_session(session.id).state.request(CHAT)
    assert request == {"messages": [{"role": "user", "content": "Look\n[image]"}]}
    assert check_request(request, CHAT) == []
