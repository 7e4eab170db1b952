"""Runs the command line."""

from kcode_session_history.cli import main

main(prog_name="session-history")
