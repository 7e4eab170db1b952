"""The `session-history` command.

Each public module here adds its commands to `main`. They import the library inside their
functions, so that `--help` stays quick.
"""

import pkgutil
from importlib import import_module

from kcode_session_history.cli._group import main

for _module in pkgutil.iter_modules(__path__):
    if not _module.name.startswith("_"):
        import_module(f"{__name__}.{_module.name}")

__all__ = ["main"]
