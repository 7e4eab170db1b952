"""The `diagram` command."""

import click

from kcode_session_history.cli._group import main
from kcode_session_history.cli._options import (
    json_option,
    open_history,
    optional_data_option,
    resolve_id,
)
from kcode_session_history.cli._output import echo_json, working


@main.command()
@click.argument("prefix", metavar="[ID]", required=False)
@optional_data_option
@click.option(
    "--machine",
    "name",
    type=click.Choice(["lifecycle", "completion", "log", "command", "stop", "box", "tool-call"]),
    default="lifecycle",
    show_default=True,
    help="The state machine to draw.",
)
@json_option
def diagram(prefix: str | None, data: str | None, name: str, as_json: bool) -> None:
    """Print a state machine as a Mermaid diagram.

    With an ID, that session's phase is highlighted in the lifecycle.
    """
    from kcode_session_history._reports import edges
    from kcode_session_history.machines import MACHINES

    machine = MACHINES[name]
    phase = None
    if prefix is not None:
        if name != "lifecycle":
            raise click.UsageError("an ID goes only with the lifecycle machine")
        with working("Finding the session"), open_history(data) as history:
            phase = history.get(resolve_id(history, prefix)).phase
    if as_json:
        states = [state.value for state in machine.states]
        transitions = [edge._asdict() for edge in edges(machine)]
        echo_json({"states": states, "transitions": transitions, "current": phase})
        return
    click.echo(format(machine, "mermaid").rstrip())
    if phase:
        click.echo("    classDef current fill:#ffd166,stroke:#333,color:#000")
        click.echo(f"    class {machine.states_map[phase].id} current")
