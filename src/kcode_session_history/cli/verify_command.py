"""The `verify` command."""

from dataclasses import asdict

import click

from kcode_session_history.cli._group import main
from kcode_session_history.cli._options import data_option, json_option
from kcode_session_history.cli._output import echo_json, one_line, progress


@main.command()
@click.argument("session", metavar="[ID]", required=False)
@data_option
@json_option
def verify(session: str | None, data: str, as_json: bool) -> None:
    """Check a store, or one session, for damage. Nothing is modified.

    Each problem is reported with its file and offset, and makes the exit status 1.
    """
    from kcode_session_history import maintenance

    report = maintenance.verify(data, session, progress=progress)
    if as_json:
        echo_json({"ok": report.ok, **asdict(report)})
    else:
        for finding in report.findings:
            click.echo(one_line(str(finding)))
        click.echo(
            f"Checked {report.sessions} session(s) in progress with {report.events} event(s) and "
            f"{report.objects} object(s), {report.receipts} receipt(s) and {report.archived} "
            f"archived item(s): {len(report.problems) or 'no'} problem(s)."
        )
    if not report.ok:
        raise SystemExit(1)
