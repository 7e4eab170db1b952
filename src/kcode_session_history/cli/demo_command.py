"""The `demo` command."""

from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click

from kcode_session_history.cli._group import main

if TYPE_CHECKING:
    from kcode_session_history import IngressJob, Session

_TIDES = "Sat 1 May: high 06:12, low 12:31\nSun 2 May: high 07:01, low 13:20"
_SKETCH = b'<svg xmlns="http://www.w3.org/2000/svg"><path d="M0 9 Q5 0 9 9"/></svg>'


@main.command()
def demo() -> None:
    """Run a short example session in a temporary directory."""
    from kcode_session_history import IngressWorker, SessionHistory

    with TemporaryDirectory(prefix="session-history-") as data:
        with SessionHistory.open(data) as history:
            session = history.create_session(effective_context_tokens=200_000)
            _converse(session)
            _heading(f"Recorded {len(session.state.events)} events, and closed the store")

        with SessionHistory.open(data) as history:
            _heading("Reopened it. This is the exact model input:")
            click.echo(history.open_session(session.id).state.render())

            _heading("Ended the session, and ran the ingress worker:")
            click.echo(f"phase    {history.request_ingress(session.id).phase}")
            result = IngressWorker(history, _remember).step()
            if result and result.error:
                raise result.error
            record = history.get(session.id)
            click.echo(f"phase    {record.phase}")

            _heading("Read it back from the archive:")
            click.echo(f"archive  {record.id}")
            click.echo(f"events   {len(history.read(record.id).events)}")
            for pending_id in history.receipts()[0].object_ids:
                kept = history.read_object(record.id, pending_id)
                click.echo(f"object   {pending_id}: {kept.file_name}, {len(kept.data)} bytes")


def _converse(session: "Session") -> None:
    from kcode_session_history.chatend import BoxContent, BoxOwner

    session.create_box("System prompt", BoxOwner.SYSTEM, "You are terse.")
    session.create_box("User message", BoxOwner.USER, "When is low tide on Saturday?")
    tides = session.create_box("Tide table", BoxOwner.tool("tides", "table"), _TIDES)
    session.create_box("Reply", BoxOwner.AGENT, "At 12:31.")
    session.summarize_box(tides, "Tides for the first weekend of May.")
    session.update_box(tides, f"{_TIDES}\nMon 3 May: high 07:49, low 14:08")  # now it is stale
    sketch = session.stage_object(_SKETCH, media_type="image/svg+xml", file_name="cove.svg")
    question = BoxContent(text="Can I walk to this cove then?", objects=[sketch])
    session.create_box("User message", BoxOwner.USER, question)


def _remember(job: "IngressJob") -> None:
    from kcode_session_history.chatend import BoxOwner

    click.echo(f"phase    {job.record.phase}")
    job.session.create_box("Memory", BoxOwner.AGENT, "The user plans a walk on 1 May.")


def _heading(text: str) -> None:
    click.secho(f"\n== {text}", bold=True)
