"""Durable session history for AI agents. Start from `SessionHistory.open`."""

from importlib import import_module
from typing import TYPE_CHECKING

from kcode_session_history.domain.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from kcode_session_history._api import *  # noqa: F403
else:
    # Loaded on first use, so that the command line and the pytest plugin start quickly.
    def __getattr__(name):
        if name[:1].isupper() or name == "__all__":
            api = import_module("kcode_session_history._api")
            if hasattr(api, name):
                return globals().setdefault(name, getattr(api, name))
        elif name in ("chatend", "integration", "machines"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
