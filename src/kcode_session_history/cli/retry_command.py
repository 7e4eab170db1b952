"""The `retry` command."""

import click

from kcode_session_history.cli._group import main
from kcode_session_history.cli._options import data_option, json_option, open_history, resolve_id
from kcode_session_history.cli._output import echo_json, one_line, working


@main.command()
@click.argument("prefix", metavar="ID")
@data_option
@json_option
def retry(prefix: str, data: str, as_json: bool) -> None:
    """Queue a failed ingress again.

    It gets a fresh budget of attempts, and keeps its checkpoint and its diagnostics.
    """
    with working("Opening the store"), open_history(data, write=True) as history:
        record = history.retry_ingress(resolve_id(history, prefix))
    if as_json:
        echo_json(record.to_dict())
    else:
        click.echo(one_line(f"{record.id} is {record.phase}"))
