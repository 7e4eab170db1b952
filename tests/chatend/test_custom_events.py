"""A user's typed events, stored as notes."""

from datetime import UTC, datetime

import pytest
from pydantic import Field, SecretStr

from kcode_session_history import InvalidInputError, UnsupportedFormatError
from kcode_session_history.chatend import CustomEvent, Note


class Rated(CustomEvent, label="rated"):
    stars: int


class RatedV3(CustomEvent, label="rated", version=3):
    share: float

    @classmethod
    def upcast(cls, data, version):
        return {"percent": data["stars"] * 20} if version == 1 else {"share": data["percent"] / 100}


class Released(CustomEvent, label="released"):
    version: str
    at: datetime
    digest: bytes
    tags: tuple[str, ...] = Field(alias="tagNames")


def test_events_come_back_typed_and_in_order_after_completion_too(history, session):
    released = Released(version="1", at=datetime.now(UTC), digest=b"\xff", tagNames=("a",))
    assert session.state.last_event_of(Rated) is None
    first = session.record(Rated(stars=1))
    with session.batch() as batch:
        batch.record(released)
        batch.record(Rated(stars=5))
    assert session.state.event(first).kind == Note(label="rated", value={"stars": 1})
    assert "stars" not in session.state.render()
    history.finish(session.id)
    for state in (session.state, history.read(session.id).state):
        assert state.events_of(Rated) == [Rated(stars=1), Rated(stars=5)]
        assert state.events_of(Rated, after=first) == [state.last_event_of(Rated)]
        assert state.events_of(Released) == [released]
        assert state.at(first).events_of(Rated) == [Rated(stars=1)]


def test_an_old_event_is_upcast_one_version_at_a_time_and_a_later_one_refused(chat):
    chat.record(Rated(stars=4))
    chat.record(RatedV3(share=0.5))
    assert chat.state.events_of(RatedV3) == [RatedV3(share=0.8), RatedV3(share=0.5)]
    with pytest.raises(UnsupportedFormatError, match="version"):
        chat.state.events_of(Rated)


def test_a_field_may_be_dropped_or_added_with_a_default(chat):
    class Commented(CustomEvent, label="rated"):
        comment: str = ""

    chat.record(Rated(stars=4))
    assert chat.state.events_of(Commented) == [Commented()]


@pytest.mark.parametrize("value", [5, {"stars": "many"}])
def test_a_note_that_does_not_fit_its_class_is_refused(chat, value):
    chat.record(Note(label="rated", value=value))
    with pytest.raises(UnsupportedFormatError, match="rated"):
        chat.state.events_of(Rated)


def test_an_event_that_would_not_read_back_is_not_written(chat):
    class Login(CustomEvent, label="login"):
        password: SecretStr

    class Unlabelled(CustomEvent):
        pass

    for event in (Login(password="secret"), RatedV3(share=float("nan")), Unlabelled()):
        with pytest.raises(InvalidInputError):
            chat.record(event)
    assert chat.state.next_id == 1


def test_the_librarys_labels_are_refused():
    with pytest.raises(InvalidInputError, match="library's own"):

        class Mine(CustomEvent, label="session-history.batch"):
            pass


def test_an_error_in_upcast_is_typed():
    class Newer(CustomEvent, label="rated", version=2):
        @classmethod
        def upcast(cls, data, version):
            return data["missing"]

    with pytest.raises(UnsupportedFormatError, match="upcast failed"):
        Newer.from_note(Note(label="rated", value={}))
