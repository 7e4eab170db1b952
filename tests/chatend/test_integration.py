"""Bare logs and archives, outside any store."""

import copy
import json
import stat
from dataclasses import replace

import pytest

from kcode_session_history import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    UnsupportedFormatError,
    integration,
)
from kcode_session_history.chatend import ProviderCostEstimate, ProviderCostSummary, ProviderReceipt
from tests.chatend.support import METADATA, NOW, SESSION_ID, USER, clock, log_in, snapshot

summarize = integration.legacy_provider_cost_summary_for_archive


def estimator(model, metering):
    return ProviderCostEstimate(metering.input_tokens * 10) if model == "known" else None


@pytest.fixture
def path(tmp_path):
    return log_in(tmp_path / "any" / "directory")


@pytest.fixture
def log(path):
    session = integration.create_session(path, METADATA, clock=clock)
    session.create_box("a", USER, "text")
    session.stage_object(b"data", media_type="a/b")
    for data in None, {"providerModel": "unknown"}:
        session.record(ProviderReceipt(manifest_hash="h", input_tokens=7, provider_data=data))
    return session


def test_a_bare_log_is_private_and_has_only_its_objects_beside_it(path, log):
    files = sorted(path.parent.iterdir())
    assert [file.name for file in files] == [f"{SESSION_ID}-1.pending-object", path.name]
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, *files)]
    assert modes == [0o700, 0o600, 0o600]
    assert integration.read_header(path) == integration.LogHeader(SESSION_ID, METADATA.created_at)


def test_an_objects_location_is_where_its_bytes_are(path, log):
    location = log.objects["pending:2"]
    data = next(path.parent.glob("*.pending-object")).read_bytes()
    assert data[location.payload_offset :][: location.payload_len] == b"data"


def test_a_log_is_never_created_over_another(path, log, tmp_path):
    before = snapshot(tmp_path)
    with pytest.raises(ConflictError):
        integration.create_session(path, METADATA)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "change",
    [{"effective_context_tokens": 0}, {"created_at": " "}, {"created_at": "\ud83d"}]
    + [{"session_id": bad} for bad in ("other", "../other", "/absolute", "", "nul\0")],
    ids=ascii,
)
def test_bad_metadata_creates_nothing(path, tmp_path, change):
    with pytest.raises(InvalidInputError):
        integration.create_session(path, replace(METADATA, **change))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("change", [{"session_id": "other"}, {"created_at": NOW}], ids=str)
def test_the_metadata_must_match_the_header(path, log, change):
    metadata = replace(METADATA, **change)
    with pytest.raises(InvalidInputError):
        integration.open_session(path, metadata)
    for source in path, log.archive_bytes():
        with pytest.raises(InvalidInputError, match="must match"):
            integration.replay(metadata, source)


def test_a_log_must_exist_and_bear_its_own_name(path, log, tmp_path):
    missing = log_in(tmp_path / "missing")
    with pytest.raises(NotFoundError):
        integration.open_session(missing, METADATA)
    with pytest.raises(NotFoundError):
        integration.replay(METADATA, missing)
    assert not missing.parent.exists()
    with pytest.raises(InvalidInputError, match=r"must end in \.session-log"):
        integration.read_header(path.with_suffix(".txt"))
    with pytest.raises(CorruptionError, match="this is the log of"):
        integration.read_header(path.rename(path.with_stem("other")))


def test_a_path_and_an_archive_replay_alike_without_the_objects(path, log):
    archive = log.archive_bytes()
    next(path.parent.glob("*.pending-object")).unlink()
    old_archive = {key: json.loads(archive)[key] for key in ("header", "events")}
    for source in path, str(path), archive, old_archive:
        state = integration.replay(METADATA, source)
        assert (state.to_dict(), state.render()) == (log.state.to_dict(), log.state.render())


def test_legacy_prices_change_the_state_and_never_the_log(path, log, tmp_path):
    before = snapshot(tmp_path)
    opened = integration.open_session(path, METADATA, "known", estimator).state
    for state in opened, integration.replay(METADATA, path, "known", estimator):
        status = state.status()
        assert (status.estimated_cost_usd_nanos, status.unpriced_provider_calls) == (70, 1)
    assert snapshot(tmp_path) == before


def test_an_archives_cost_is_summed_without_changing_it(log):
    archive = log.archive_bytes()
    parsed = json.loads(archive)
    untouched = copy.deepcopy(parsed)
    for source in archive, archive.decode(), parsed:
        assert summarize(source, "known", estimator) == ProviderCostSummary(70, 1)
    assert summarize(parsed, None, estimator) == ProviderCostSummary(0, 2)
    assert parsed == untouched


@pytest.mark.parametrize(
    ("archive", "error"),
    [
        (b'{"events": [', CorruptionError),
        (b"[]", CorruptionError),
        ({"events": None}, CorruptionError),
        ({"events": [{"role": "user-message"}]}, CorruptionError),
        ({"events": [object()]}, CorruptionError),
        ({"header": {"formatVersion": "9"}, "events": []}, UnsupportedFormatError),
        (None, InvalidInputError),
    ],
)
def test_what_is_not_an_archive_is_refused(archive, error):
    with pytest.raises(error):
        summarize(archive, None, estimator)
