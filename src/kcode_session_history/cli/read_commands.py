"""`list`, `show` and `events`."""

import json
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from kcode_session_history.cli._group import main
from kcode_session_history.cli._options import (
    context_tokens_option,
    data_option,
    json_option,
    open_history,
    optional_data_option,
    resolve_id,
)
from kcode_session_history.cli._output import echo_json, one_line, printable, working

if TYPE_CHECKING:
    from kcode_session_history import SessionSummary

# Duplicates `Phase`, because importing it would slow down `--help`. A test keeps the two equal.
PHASES = ("active", "ingress_pending", "ingress_in_progress", "ingress_failed", "complete")

_target = click.argument("target", metavar="ID|PATH")


@main.command("list")
@data_option
@click.option("--phase", type=click.Choice(PHASES), help="List only the sessions in this phase.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="List only the newest N.")
@json_option
def list_sessions(data: str, phase: str | None, limit: int | None, as_json: bool) -> None:
    """List sessions, the most recently updated first."""
    with working("Reading the sessions"), open_history(data) as history:
        from kcode_session_history import Phase
        from kcode_session_history._reports import summary_json

        rows = history.summaries(phase=Phase(phase) if phase else None, limit=limit)
    if as_json:
        echo_json([summary_json(row) for row in rows])
    else:
        _echo_table(("ID", "PHASE", "UPDATED", "EVENTS", "TITLE"), [*map(_cells, rows)])


@main.command()
@_target
@optional_data_option
@click.option("--at", type=click.IntRange(0), metavar="N", help="Show it as of event N.")
@context_tokens_option(
    default=None, help="The context size, for a log that comes without metadata."
)
@click.option(
    "--session-type",
    metavar="TYPE",
    help="Its type, if that is not on record and is not 'conversation'.",
)
@json_option
def show(
    target: str,
    data: str | None,
    at: int | None,
    context_tokens: int | None,
    session_type: str | None,
    as_json: bool,
) -> None:
    """Print the model input of a session, or of a .session-log file.

    The footer has the time of the last event shown. Control characters are escaped; --json has the
    exact text.
    """
    with working("Replaying the log"):
        from kcode_session_history.chatend import ContextProjection
        from kcode_session_history.cli._sources import find_source
        from kcode_session_history.domain.checks import adapter

        source = find_source(target, data)
        state = source.state
        if state is None:
            if context_tokens is None:
                raise click.ClickException(
                    f"the context size of {target} is not on record: pass --context-tokens N"
                )
            state = source.replay(context_tokens, session_type)
        elif context_tokens or session_type:
            click.echo("Warning: the log has metadata, which is used instead.", err=True)
        at = len(source.events) if at is None else at
        context = state.at(at).projection()
    if as_json:
        parts = adapter(ContextProjection).dump_python(context, mode="json")
        echo_json(
            {"id": source.session_id, "at": at, "context": parts, "chatendText": context.render()}
        )
    else:
        click.echo(printable(context.render()))


@main.command()
@_target
@optional_data_option
@click.option("--follow", "-f", is_flag=True, help="Wait for new events, until it completes.")
@json_option
def events(target: str, data: str | None, follow: bool, as_json: bool) -> None:
    """List the events of a session, or of a .session-log file."""
    if follow:
        _follow(target, data, as_json)
        return
    with working("Reading the log"):
        from kcode_session_history._reports import gist
        from kcode_session_history.chatend import Event
        from kcode_session_history.cli._sources import find_source
        from kcode_session_history.domain.checks import adapter

        found = list(find_source(target, data).events)
    if as_json:
        echo_json(adapter(list[Event]).dump_python(found, mode="json"))
    else:
        rows = [(str(it.id), it.recorded_at[:40], it.kind.type, gist(it.kind)) for it in found]
        _echo_table(("EVENT", "RECORDED", "TYPE", "ABOUT"), rows)


def _follow(target: str, data: str | None, as_json: bool) -> None:
    from kcode_session_history._reports import gist
    from kcode_session_history.chatend import Event
    from kcode_session_history.domain.checks import adapter

    with open_history(data) as history, history.follow(resolve_id(history, target)) as events:
        for it in events:
            if as_json:  # ASCII alone, so that stored text cannot steer a terminal.
                click.echo(json.dumps(adapter(Event).dump_python(it, mode="json")))
            else:
                cells = f"{it.id:<5}", it.recorded_at[:40] or "-", it.kind.type, gist(it.kind)
                click.echo("  ".join(map(one_line, cells)))


def _cells(row: "SessionSummary") -> tuple[str, ...]:
    from kcode_session_history.domain import times

    moment = times.parse(row.updated_at)
    # A completed session is listed under its archive's ID, but people know it by its own.
    own_id = row.record.state.get("sessionId") if row.record and row.phase == "complete" else None
    return (
        own_id or row.id,
        row.phase or "",
        times.format_time(moment) if moment else "",
        "" if row.damaged or row.phase == "complete" else str(row.event_count),
        f"DAMAGED: {row.damage}" if row.damaged else (row.title or "")[:120],
    )


def _echo_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print aligned columns. On a terminal, the last column is truncated to fit."""
    table = [[one_line(cell) or "-" for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)][:-1]
    room = None
    if sys.stdout.isatty():
        room = max(20, shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths))
    lines = ("  ".join([*map(str.ljust, row, widths), row[-1][:room]]) for row in table)
    click.echo("\n".join(lines))
