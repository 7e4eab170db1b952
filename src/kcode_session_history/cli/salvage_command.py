"""The `salvage` command."""

from dataclasses import asdict

import click

from kcode_session_history.cli._group import main
from kcode_session_history.cli._options import context_tokens_option, data_option, json_option
from kcode_session_history.cli._output import echo_json, one_line, progress


@main.command()
@click.argument("session", metavar="[ID]", required=False)
@data_option
@context_tokens_option(help="The context size of a session that has no lifecycle record left.")
@json_option
def salvage(session: str | None, data: str, context_tokens: int, as_json: bool) -> None:
    """Recover what comes before the damage, in one session or in all.

    It says what was lost, and keeps the originals under sessions/salvaged/. Stop the store's
    writers first. It is for data directories only.
    """
    from kcode_session_history import maintenance

    done = maintenance.salvage(
        data, session, effective_context_tokens=context_tokens, progress=progress
    )
    if as_json:
        echo_json(list(map(asdict, done)))
        return
    for salvaged in done:
        click.echo(f"Salvaged session {salvaged.session_id}")
        for repair in salvaged.repairs:
            click.echo("  " + one_line(f"{repair.path}: {repair.message}"))
        for path in salvaged.originals:
            click.echo("  " + one_line(f"original kept as {path}"))
    if not done:
        click.echo("Nothing was changed: salvage found no damage that it can repair.")
