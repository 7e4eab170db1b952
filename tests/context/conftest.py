import multiprocessing

import pytest

from kcode_session_history import SessionHistory

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", "kcode_session_history._api"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["files", "postgres"])
def location(request, tmp_path):
    """A store that several processes can open."""
    return (
        tmp_path / "data" if request.param == "files" else request.getfixturevalue("postgres_url")
    )


def in_child(work, location, session_id, pipe):
    with SessionHistory.open(location) as history:
        work(history.open_session(session_id), pipe)


@pytest.fixture
def spawn(location):
    """Runs `work(session, pipe)` in a new process, and waits for it to send something."""
    children = []

    def start(work, session_id):
        ours, theirs = PROCESSES.Pipe()
        child = PROCESSES.Process(target=in_child, args=(work, location, session_id, theirs))
        child.start()
        theirs.close()
        children.append((child, ours))
        ours.recv()
        return child

    yield start
    for child, _ in children:
        child.kill()
        child.join()
