"""`retry`."""

import click

from kcode_session_history.cli._common import (
    data_option,
    echo_json,
    json_option,
    main,
    one_line,
    open_history,
    resolve_id,
    working,
)


@main.command()
@click.argument("prefix", metavar="ID")
@data_option
@json_option
def retry(prefix: str, data: str, as_json: bool) -> None:
    """Queue a session whose ingress failed again.

    It gets a fresh budget of attempts, and keeps its checkpoint and its diagnostics.
    """
    with working("Opening the store"), open_history(data, write=True) as history:
        record = history.retry_ingress(resolve_id(history, prefix))
    if as_json:
        echo_json(record.to_dict())
    else:
        click.echo(one_line(f"{record.id} is {record.phase}"))
