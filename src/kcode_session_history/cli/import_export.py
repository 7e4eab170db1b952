"""`import` and `export`: conversations as files of a provider's messages."""

import json
from typing import IO, Any

import click

from kcode_session_history.cli._group import main
from kcode_session_history.cli._options import (
    context_tokens_option,
    data_option,
    json_option,
    open_history,
    resolve_id,
)
from kcode_session_history.cli._output import echo_json, working
from kcode_session_history.domain.errors import ConflictError, InvalidInputError

_FORMATS = click.Choice(["openai-chat", "openai-responses", "anthropic"])


@main.command("import")
@click.argument("file", type=click.File("rb"))
@data_option
@click.option("--format", type=_FORMATS, help="By default it is detected from the messages.")
@context_tokens_option(help="The size of the model's context.")
@json_option
def import_(
    file: IO[bytes], data: str, format: str | None, context_tokens: int, as_json: bool
) -> None:
    """Create a session from a JSON or JSON Lines file, and print its ID.

    The store is created if it does not exist. For standard input, FILE is -.
    """
    from kcode_session_history import SessionHistory
    from kcode_session_history.importing.documents import read_document

    with working("Importing"):
        try:
            document = read_document(file.read(), format)
            # Do a dry run in memory first, so that a bad file leaves nothing behind.
            with SessionHistory.in_memory() as rehearsal:
                session = rehearsal.create_session(effective_context_tokens=context_tokens)
                with session.batch() as batch:
                    document.add_to(batch)
                objects = {it: rehearsal.read_object(session.id, it) for it in session.objects}
        except InvalidInputError as error:
            raise InvalidInputError(f"{getattr(file, 'name', '-')}: {error}") from None
        with SessionHistory.open(data) as history:
            size, events = context_tokens, session.state.events
            session_id = history.create_session(
                effective_context_tokens=size, events=events, objects=objects
            ).id
    if as_json:
        echo_json({"id": session_id, "format": document.format, "messages": len(document)})
    else:
        click.echo(session_id)


@main.command()
@click.argument("id")
@data_option
@click.option("--format", type=_FORMATS, help="By default it is that of the newest message.")
@click.option("--as-stored", is_flag=True, help="Convert no message, and leave none out.")
@click.option("--jsonl", is_flag=True, help="One message a line. The default for a .jsonl file.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True),
    default="-",
    help="The file to write, instead of standard output.",
)
def export(id: str, data: str, format: Any, as_stored: bool, jsonl: bool, output: str) -> None:
    """Write a session's current context as a provider's messages."""
    if format and as_stored:
        raise click.UsageError("--as-stored converts nothing, so it takes no --format")
    with open_history(data) as history, working("Reading"):
        state = history.read(resolve_id(history, id)).state
        if state is None:
            raise ConflictError(f"session {id} cannot be replayed, so it has no messages")
        # The history must still be open, because large media is read from its objects.
        if as_stored:
            messages = state.stored_messages()
        else:
            messages = state.messages(format or state.message_format or "openai-chat")
    if not as_stored and (calls := len(state.unfinished_tools())):
        click.echo(f"Left out {calls} unfinished tool call(s); --as-stored keeps them.", err=True)
    # As ASCII, the JSON is exact in any locale and safe on any terminal.
    if jsonl or output.lower().endswith((".jsonl", ".ndjson")):
        text = "".join(json.dumps(message) + "\n" for message in messages)
    else:
        text = json.dumps(messages, indent=2) + "\n"
    with click.open_file(output, "w") as file:
        file.write(text)
