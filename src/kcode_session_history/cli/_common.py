"""What the commands share: the group, the options, and safe output."""

import io
import json
import logging
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

import click

from kcode_session_history import __version__
from kcode_session_history.domain.errors import (
    InvalidInputError,
    NotFoundError,
    SessionHistoryError,
)

if TYPE_CHECKING:
    from kcode_session_history import SessionHistory

T = TypeVar("T")

_TICK_SECONDS = 0.5
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Make text safe for one line of a terminal."""
    return " ".join(printable(text).split())


def echo_json(value: object) -> None:
    """Print a report. It is ASCII, so it is exact and safe on any terminal."""
    click.echo(json.dumps(value, indent=2).replace("\x7f", "\\u007f"))


def progress(items: Iterable[T], label: str) -> Iterator[T]:
    """Go through items, with a bar on standard error if that is a terminal."""
    with click.progressbar(
        items, label=label, file=sys.stderr, hidden=not sys.stderr.isatty()
    ) as bar:
        yield from bar


@contextmanager
def working(label: str) -> Iterator[None]:
    """Count the seconds of one long step, on standard error if that is a terminal."""
    done = threading.Event()

    def tick() -> None:
        for ticks in count(1):
            if done.wait(_TICK_SECONDS):
                click.echo("\r\x1b[K" * (ticks > 1), err=True, nl=False)
                return
            click.echo(f"\r{label}: {ticks * _TICK_SECONDS:.1f} s", err=True, nl=False)

    if not sys.stderr.isatty():
        yield
        return
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


_data = partial(
    click.option,
    "--data",
    envvar="SESSION_HISTORY_DATA",
    show_envvar=True,
    metavar="DIR|URL",
    help="The store: a data directory or a postgresql:// URL.",
)
data_option = _data(required=True)
optional_data_option = _data()
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def open_history(data: str | None, *, write: bool = False) -> "SessionHistory":
    """Open a store that exists. A mistyped location is never made into one."""
    from kcode_session_history import SessionHistory

    if data is None:
        raise click.UsageError("an ID needs a store: pass --data, or set SESSION_HISTORY_DATA")
    history = SessionHistory.open(data, read_only=True)
    if not write:
        return history
    history.close()
    return SessionHistory.open(data)


def resolve_id(history: "SessionHistory", prefix: str) -> str:
    """Find the one session whose ID, or whose archive's ID, starts with a prefix."""
    if not prefix:
        raise click.UsageError("the ID is empty")
    with suppress(NotFoundError, InvalidInputError):
        return history.get(prefix).id  # a whole ID needs no scan of the store
    matches = history.find_ids(prefix)
    if not matches:
        raise NotFoundError(f"no session starts with {prefix!r}")
    if len(matches) > 1:
        some = ", ".join(matches[:3]) + (", ..." if matches[3:] else "")
        raise InvalidInputError(f"{len(matches)} sessions start with {prefix!r}: {some}")
    return matches[0]


class _LogLines(logging.Handler):
    """Shows the library's warnings, which can quote stored text."""

    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(self.format(record)), err=True)


@contextmanager
def _errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise
    except click.ClickException as error:
        brief = click.ClickException(one_line(error.format_message()))
        brief.exit_code = error.exit_code  # type: ignore[misc]
        raise brief from None
    except (SessionHistoryError, OSError, ModuleNotFoundError) as error:
        raise click.ClickException(one_line(str(error))) from None


class _Group(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _errors_in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        handler = _LogLines(logging.WARNING)
        logging.root.addHandler(handler)
        try:
            with _errors_in_one_line():
                return super().invoke(ctx)
        finally:
            logging.root.removeHandler(handler)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Inspect and look after stored agent sessions."""
