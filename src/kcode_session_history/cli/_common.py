"""What the commands share: the group, the options, and safe output."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import click

from kcode_session_history import __version__
from kcode_session_history.domain.errors import SessionHistoryError

if TYPE_CHECKING:
    from kcode_session_history import SessionHistory

T = TypeVar("T")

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


data_option = click.option(
    "--data",
    envvar="SESSION_HISTORY_DATA",
    show_envvar=True,
    required=True,
    metavar="DIR|URL",
    help="The store: a data directory or a postgresql:// URL.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def open_history(data: str, *, write: bool = False) -> "SessionHistory":
    """Open a store that exists. A mistyped location is never made into one."""
    from kcode_session_history import SessionHistory

    history = SessionHistory.open(data, read_only=True)
    if not write:
        return history
    history.close()
    return SessionHistory.open(data)


def resolve_id(history: "SessionHistory", prefix: str) -> str:
    """Find the one session whose ID, or whose archive's ID, starts with a prefix."""
    matches = history.find_ids(prefix)
    if len(matches) != 1:
        problem = "more than one session starts" if matches else "no session starts"
        raise click.ClickException(f"{problem} with {prefix!r}")
    return matches[0]


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SessionHistoryError as error:
            raise click.ClickException(one_line(str(error))) from None


@click.group(cls=_Group)
@click.version_option(__version__)
def main() -> None:
    """Inspect and look after stored agent sessions."""
