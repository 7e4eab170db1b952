"""The `copy` command."""

from dataclasses import asdict

import click

from kcode_session_history.cli._group import main
from kcode_session_history.cli._options import json_option
from kcode_session_history.cli._output import echo_json, progress


@main.command()
@click.argument("source", metavar="FROM")
@click.argument("target", metavar="TO")
@json_option
def copy(source: str, target: str, as_json: bool) -> None:
    """Copy a whole store to a new one, and verify it.

    FROM and TO are each a data directory or a postgresql:// URL. Stop whatever writes to FROM
    first; the copy does not change it. After an interruption, run the same command again.
    """
    from kcode_session_history.copying import copy_store

    report = copy_store(source, target, progress=progress)
    if as_json:
        echo_json(asdict(report))
        return
    click.echo("Copied and verified:")
    click.echo(f"  sessions in progress  {report.sessions}")
    click.echo(f"    their events        {report.events}")
    click.echo(f"    their objects       {report.objects}")
    click.echo(f"  receipts              {report.receipts}")
    click.echo(f"    archived items      {report.archived}")
    if report.elsewhere:
        click.echo(
            f"Not copied: {len(report.elsewhere)} that the receipts name outside this store's "
            "archive. --json lists them."
        )
