"""The root click group. It reports each error in one line."""

import atexit
import gc
import io
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from kcode_session_history import __version__
from kcode_session_history.cli._output import one_line, printable
from kcode_session_history.domain.errors import SessionHistoryError

_DATABASE_URL = re.compile(r"(postgres(?:ql)?://)\S.*", re.IGNORECASE)


class _LogHandler(logging.Handler):
    """Prints the library's warnings, escaped because they can quote stored text."""

    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(self.format(record)), err=True)


@contextmanager
def _errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise
    except click.ClickException as error:
        brief = _one_line_error(error.format_message())
        brief.exit_code = error.exit_code  # type: ignore[misc]
        raise brief from None
    except (SessionHistoryError, OSError, ModuleNotFoundError) as error:
        raise _one_line_error(str(error)) from None


def _one_line_error(message: str) -> click.ClickException:
    # A misplaced URL is quoted like any other argument, so hide it: it may hold a password.
    return click.ClickException(_DATABASE_URL.sub(r"\1...", one_line(message)))


class _Group(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _errors_in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        handler = _LogHandler(logging.WARNING)
        logging.root.addHandler(handler)
        # What a command loads lives until exit, so garbage collection would waste a fifth of its
        # time.
        thresholds = gc.get_threshold()
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        try:
            with _errors_in_one_line():
                return super().invoke(ctx)
        finally:
            gc.set_threshold(*thresholds)
            logging.root.removeHandler(handler)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Inspect and maintain stored agent sessions."""
