"""Load that must not make the store grow, stall or fail."""

import errno
import fcntl
import io
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kcode_session_history import SessionHistory, SyncFailedError
from kcode_session_history.infrastructure.files.disk import Disk
from kcode_session_history.testing import SimulatedDisk
from tests.lifecycle.support import active, command
from tests.postgres.cluster import with_parameters


def test_a_journal_is_compacted_while_it_runs_and_others_follow(open_history):
    history, other = open_history(), open_history()
    head = command(history, id := active(history))
    for number in range(60):
        writer = history if number % 20 else other
        writer.checkpoint(id, {"n": number, "notes": "x" * 100_000}, expected_version=number + 1)
        with (store := history._backend.store).lock(id):
            assert sum(len(it.state) for it in store.journals.select_events(id)) < 1_000_000
    for reader in (history, other, open_history(read_only=True)):
        assert (reader.get(id).state["n"], reader.command_heads()) == (59, [head])


def test_a_journal_takes_writes_again_once_its_disk_syncs_again():
    def failing(operation):
        if operation.name == "sync":
            raise OSError(errno.ENOSPC, "full")

    disk = SimulatedDisk()
    with disk.open_history("/data") as history:
        head = history.claim_command(command(history, active(history)).id)
        with disk.watching(failing), pytest.raises(SyncFailedError):
            history.release_command(head.id)
        assert history.release_command(head.id).status == "pending"


def test_slow_uploads_hold_no_connection(postgres_url):
    class Slow(io.RawIOBase):
        def read(self, size):
            started.release()
            assert may_end.wait(20)
            return b""

    started, may_end = threading.Semaphore(0), threading.Event()
    url = with_parameters(postgres_url, pool_size=2)
    with SessionHistory.open(url) as history, ThreadPoolExecutor(4) as pool:
        ids = [active(history) for _ in range(4)]
        uploads = [pool.submit(history.stage_object, id, Slow(), media_type="a/b") for id in ids]
        assert all(started.acquire(timeout=20) for _ in ids)
        assert history.health().ok
        may_end.set()
        assert [it.result() for it in uploads] == ["pending:1"] * 4


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EIO])
def test_only_a_volume_without_full_syncs_gets_a_plain_one(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    synced = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(os, "fsync", synced.append)
    for sync in (Disk().sync, Disk().sync_directory):
        if code == errno.EIO:
            with pytest.raises(OSError, match=os.strerror(code)):
                sync(7)
        else:
            sync(7)
    assert synced == ([] if code == errno.EIO else [7, 7])
