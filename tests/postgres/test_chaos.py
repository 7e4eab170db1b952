"""Workers are killed and the server crashes, and no work is lost or completed twice."""

import subprocess
import sys
import time
from pathlib import Path

from kcode_session_history import SessionHistory

SESSIONS = 200
KILL_AT = range(15, SESSIONS, 25)
CRASH_AT = (50, 130)


def test_each_session_completes_exactly_once(own_cluster, tmp_path):
    def start_worker():
        script = Path(__file__).with_name("chaos_worker.py")
        return subprocess.Popen([sys.executable, script, own_cluster.url], stdout=acknowledged)

    def kill(worker):
        assert worker.poll() is None, "a worker died by itself"
        worker.kill()
        worker.wait()

    def wait_for(count):
        deadline = time.monotonic() + 60
        while len(history.receipts()) < count:
            assert time.monotonic() < deadline, "the workers are stuck"
            time.sleep(0.05)

    with (
        SessionHistory.open(own_cluster.url) as history,
        (tmp_path / "acknowledged").open("a") as acknowledged,
    ):
        ids = [history.create_session(effective_context_tokens=9000).id for _ in range(SESSIONS)]
        for id in ids:
            history.enqueue_command(id, idempotency_id="1", kind="message")
        workers = [start_worker() for _ in range(4)]
        try:
            for count in sorted([*KILL_AT, *CRASH_AT]):
                wait_for(count)
                if count in CRASH_AT:
                    own_cluster.stop()
                    own_cluster.start()
                else:
                    workers.append(start_worker())
                    kill(workers.pop(0))
            wait_for(SESSIONS)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()

        receipts = history.receipts()
        assert sorted(receipt.session_id for receipt in receipts) == sorted(ids)
        assert {row.phase for row in history.summaries()} == {"complete"}
        archive_ids = {receipt.session_id: receipt.session_object_id for receipt in receipts}
        lines = [line.split() for line in (tmp_path / "acknowledged").read_text().splitlines()]
        completed = [(id, archive_id) for verb, id, archive_id in lines if verb == "completed"]
        assert len(completed) == len(set(completed)) >= SESSIONS - len(KILL_AT) - 4 * 3
        assert set(completed) <= set(archive_ids.items())
        written = [(id, text) for verb, id, text in lines if verb == "wrote"]
        assert len(written) >= 2 * SESSIONS
        for id, text in written:
            assert text.encode() in history.read_archive(archive_ids[id])
