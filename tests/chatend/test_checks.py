"""The checks, times and machines that both aggregates share."""

import math
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest
from pydantic import TypeAdapter, ValidationError
from statemachine import State, StateMachine

from kcode_session_history import CorruptionError, InvalidInputError
from kcode_session_history.chatend import BoxContent
from kcode_session_history.domain import checks, times
from kcode_session_history.domain.machines import advance
from kcode_session_history.domain.values import JsonObject
from tests.chatend.support import HALF_AN_EMOJI, raises

LIMIT = 64 * 1024 * 1024
PLAIN = "x must be 1-255 ASCII letters, digits, '-' or '_', not "
SECONDS = "x must be a number of seconds, 0 or more"


@pytest.mark.parametrize(
    ("check", "given", "message"),
    [
        (checks.require_text, b"a", "x must be text, not bytes"),
        (checks.require_text, HALF_AN_EMOJI, "x has a lone surrogate at index 0"),
        (checks.require_filled, None, "x must be text, not NoneType"),
        (checks.require_filled, "", "x must not be blank"),
        (checks.require_filled, " \t\u2003", "x must not be blank"),
        (checks.require_count, -1, "x must be an integer from 0 to 2**64-1"),
        (checks.require_seconds, -0.1, SECONDS),
        (checks.require_seconds, math.nan, SECONDS),
        (checks.require_seconds, True, SECONDS),
        (checks.require_seconds, "1", SECONDS),
        (checks.require_list, "ab", "x must be a list, not str"),
        (checks.require_list, b"ab", "x must be a list, not bytes"),
        (checks.require_list, {1: 2}, "x must be a list, not dict"),
        (checks.require_list, 1, "x must be a list, not int"),
        (checks.require_mapping, [], "x must be a mapping, not list"),
        (checks.require_id, 1, "x must be text, not int"),
        (checks.require_id, "", PLAIN + "''"),
        (checks.require_id, "../a", PLAIN + "'../a'"),
        (checks.require_id, "a\n", PLAIN + "'a\\n'"),
        (checks.require_id, "a" * 256, PLAIN + "'" + "a" * 79),
        (
            checks.require_record_size,
            LIMIT + 1,
            "x is over the limit of 64 MiB; stage it as an object",
        ),
        (times.time_text, 5, "x must be text, not int"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_refusal_names_the_field_and_the_cause(check, given, message):
    with raises(InvalidInputError, message):
        check(given, "x")


def test_the_edges_of_each_range_are_taken():
    assert checks.require_count(0, "x") == 0
    assert checks.require_id("aZ9-_" * 51, "x") == "aZ9-_" * 51
    assert checks.require_record_size(LIMIT, "x") is None
    assert checks.require_list(iter([1]), "x") == [1]
    seconds = [checks.require_seconds(given, "x") for given in (0, 0.5, math.inf, 10**400)]
    assert seconds == [0, 0.5, math.inf, math.inf]


def test_an_idempotency_id_is_measured_in_bytes():
    for good in "a", "é" * 127 + "a":
        assert checks.require_idempotency_id(good) == good
    for bad in "", "é" * 128:
        with raises(InvalidInputError, "idempotency_id must be 1-255 bytes long"):
            checks.require_idempotency_id(bad)
    with raises(InvalidInputError, "idempotency_id must be text, not int"):
        checks.require_idempotency_id(1)


def test_a_refusal_does_not_quote_the_value():
    with raises(InvalidInputError, "BoxContent.objects.1: Input should be a valid string"):
        checks.coerce(BoxContent, {"objects": ["a", b"a secret"]})


def test_a_refusal_names_a_generic_type_without_its_parameters():
    with pytest.raises(ValidationError) as caught:
        TypeAdapter(list[str]).validate_python([1])
    assert checks.describe(caught.value) == "list.0: Input should be a valid string"


def test_a_json_object_field_takes_objects_only_and_freezes_them():
    adapter = TypeAdapter(JsonObject)
    for frozen in adapter.validate_python({"a": [1]}), adapter.validate_json('{"a": [1]}'):
        assert frozen == {"a": [1]}
        with pytest.raises(TypeError):
            frozen["a"].clear()
    with pytest.raises(ValidationError):
        adapter.validate_python([1])
    with pytest.raises(ValidationError):
        adapter.validate_json("[1]")


def test_damage_says_where_it_is_as_far_as_that_is_known():
    error = CorruptionError("bad", "file", 0)
    assert (error.problem, error.path, error.offset) == error.args == ("bad", "file", 0)
    assert (str(error), str(CorruptionError("bad"))) == ("file: bad at offset 0", "bad")


@pytest.fixture
def far_from_greenwich(monkeypatch):
    monkeypatch.setenv("TZ", "EAST-9")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def test_times_are_written_in_utc(far_from_greenwich):
    moment = datetime(2027, 1, 2, 0, 30, 5, 120, tzinfo=timezone(timedelta(hours=1)))
    assert times.time_text(moment, "x") == "2027-01-01T23:30:05Z"
    assert times.format_exact_time(moment) == "2027-01-01T23:30:05.000120Z"
    assert times.time_text("any text", "x") == "any text"


@pytest.mark.parametrize(
    ("moment", "message"),
    [
        ("noon", "a time must be a datetime, not str"),
        (datetime(2027, 1, 2), "the time 2027-01-02 00:00:00 must have a time zone"),
        (
            datetime(1, 1, 1, tzinfo=timezone(timedelta(hours=1))),
            "0001-01-01 00:00:00+01:00 is out of range in UTC",
        ),
    ],
)
def test_a_time_that_has_no_place_in_utc_is_refused(moment, message):
    with raises(InvalidInputError, message):
        times.format_time(moment)


def test_times_are_compared_as_instants():
    spellings = ["1970-01-01t00:00:01.000002999z", "1970-01-01T01:00:01.000002+01:00"]
    moment = datetime(1970, 1, 1, 0, 0, 1, 2, tzinfo=UTC)
    assert {times.instant(each) for each in (*spellings, moment)} == {1_000_002}
    assert times.instant("9999-01-01T00:00:00.000001Z") % 1000 == 1
    assert times.parse(spellings[1]).tzinfo is UTC
    for unknown in None, "soon", "2027-01-02T00:00:00", "0001-01-01T00:00:00+01:00":
        assert times.instant(unknown) < times.instant("0001-01-01T00:00:00Z")


class Door(StateMachine):
    shut = State(initial=True)
    open = State(final=True)
    push = shut.to(open, cond="unlocked")


def test_a_machine_answers_from_its_state_its_trigger_and_the_facts():
    assert advance(Door, "shut", "push", unlocked=True) == "open"
    assert advance(Door, "shut", "push") is None
    assert advance(Door, "open", "push", unlocked=True) is None
