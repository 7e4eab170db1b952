"""The command line, from the start of the process to its end."""

import json
import shutil
from functools import partial

from benchmarks.footprint import python
from benchmarks.harness import Row, growth, race, suite
from benchmarks.workloads import conversation, fill, items, texts
from kcode_session_history import SessionHistory

command = partial(python, "-m", "kcode_session_history")


def commands_on(directory, size):
    data, saved = directory / str(size), directory / f"{size}.json"
    fill(data, size)
    saved.write_text(json.dumps(items(texts(size))))
    with SessionHistory.open(data) as history:
        id, failed = conversation(history, texts(size)).id, []
        for _ in range(3):
            failed.append(conversation(history, texts(1)).id)
            history.start_ingress(history.request_ingress(failed[-1]).id)
            history.fail_ingress(failed[-1], stage="test", message="no", retryable=False)

    def on_store(*arguments):
        return partial(command, *arguments, "--data", data)

    def copy():
        command("copy", data, directory / "copy")
        shutil.rmtree(directory / "copy")

    return {
        "list": on_store("list"),
        "show": on_store("show", id),
        "events": on_store("events", id),
        "export": on_store("export", id, "--format", "openai-chat"),
        "retry": lambda: on_store("retry", failed.pop())(),
        "verify": on_store("verify"),
        "salvage": on_store("salvage", id),
        "copy": copy,
        "import": on_store("import", saved),
    }


@suite
def commands(directory, scale):
    times = race({"help": partial(command, "--help")}, rounds=5, calls=1)
    yield Row("`--help`", times["help"], "the bound", 0.3, within=1)
    stores = {size: commands_on(directory, size) for size in (100, 10_000 * scale)}
    for name in stores[100]:
        times = race({size: each[name] for size, each in stores.items()}, rounds=1, calls=1)
        yield growth(f"`{name}`, sessions and events", times, linear=True)
