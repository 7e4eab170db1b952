"""Memory, and the time to start. Each is measured in a process of its own."""

import subprocess
import sys
from functools import partial

from benchmarks.harness import Row, race, suite
from benchmarks.workloads import conversation, texts
from kcode_session_history import SessionHistory

OPEN_SESSION = """
import gc, sys, tracemalloc
from kcode_session_history import SessionHistory
history = SessionHistory.open(sys.argv[1])
tracemalloc.start()
session = history.open_session(sys.argv[2])
session.state.render()
gc.collect()
print(tracemalloc.get_traced_memory()[0])
"""

STREAM_OBJECT = """
import re, resource, sys
from kcode_session_history import SessionHistory
with SessionHistory.open(sys.argv[1]) as history, open(sys.argv[2], "rb") as source:
    session = history.create_session(effective_context_tokens=1000)
    pending_id = session.stage_object(source, media_type="application/octet-stream")
    assert sum(map(len, session.open_object(pending_id).chunks())) == source.tell()
if sys.platform == "linux":  # there, getrusage starts from the parent's peak
    print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


@suite
def memory(directory, scale):
    messages = texts(10_000 * scale)
    with SessionHistory.open(directory / "ours") as history:
        session_id = conversation(history, messages).id
    held = int(python("-c", OPEN_SESSION, directory / "ours", session_id))
    name = f"Memory of an open session, {len(messages):,} messages"
    yield Row(name, held, "its text", sum(map(len, messages)), within=4, goal=3, unit="B")

    gibibytes = 2 * scale
    with open(directory / "source", "wb") as source:
        source.truncate(gibibytes * 2**30)
    peak = int(python("-c", STREAM_OBJECT, directory / "ours", directory / "source"))
    name = f"Peak memory to stage and read {gibibytes} GiB"
    yield Row(name, peak, "the bound", 100e6, within=1, unit="B")


@suite
def imports(directory, scale):
    statements = {
        "ours": "from kcode_session_history import SessionHistory",
        "agents": "import agents",
    }
    contenders = {name: partial(python, "-c", line) for name, line in statements.items()}
    times = race(contenders, rounds=5, calls=1)
    name = "Start Python and import `SessionHistory`"
    yield Row(name, times["ours"], "`import agents`", times["agents"], at_least=3, goal=4)
