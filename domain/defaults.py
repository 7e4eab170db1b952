"""Defaults that several interfaces share. It imports nothing, so that `--help` stays quick."""

DEFAULT_CONTEXT_TOKENS = 128_000
"""The context size of a session that is created without one."""

DEFAULT_IDLE_SECONDS = 40.0
"""How long an HTTP client may stall."""
