"""A state depends on its events alone."""

import pytest

from kcode_session_history.chatend import BoxContent
from tests.chatend.support import USER
from tests.messages.samples import FORMATS, user


def test_two_replays_are_equal_until_the_log_grows(history, session, open_history):
    session.create_box("Page", USER, "text")
    before = history.read(session.id).state
    assert before == open_history().read(session.id).state == session.state
    session.create_box("Page", USER, "text")
    assert before != history.read(session.id).state


@pytest.mark.parametrize(
    "malformed", [5, {}, {"format": "anthropic"}, {"format": "no", "message": 1}]
)
def test_a_malformed_provider_message_reads_as_it_replays(memory, chat, malformed):
    def messages_of(state):
        return state.stored_messages(), state.message_format, [*map(state.messages, FORMATS)]

    (box,) = chat.add_messages([user("Hi")], format="anthropic")
    assert chat.state.stored_messages() == [user("Hi")]
    chat.update_box(box, BoxContent(text="Changed", metadata={"providerMessage": malformed}))
    assert messages_of(chat.state) == messages_of(memory.read(chat.id).state)


def test_views_taken_before_close_do_not_show_the_next_handles_writes(memory, chat):
    chat.create_box("Page", USER, "old")
    boxes, events, pending, objects = (
        chat.state.boxes,
        chat.state.events,
        chat.state.pending,
        chat.objects,
    )
    chat.close()
    with memory.open_session(chat.id) as following:
        following.update_box(1, "new")
        following.create_box("Page", USER, "text")
        following.stage_object(b"data", media_type="text/plain")
    assert [len(view) for view in (boxes, events, pending, objects)] == [1, 1, 0, 0]
    assert boxes[1].canonical.content.text == "old"
