"""Names each sync of the product by the calls that lead to it, and can leave one out."""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from kcode_session_history.testing.simulated_disk import SimulatedDisk

_SHARED = (".files.operations", ".files.scratch")


def _site():
    """Follow the stack through the shared helpers, up to the code that wanted the sync."""
    frame, names = sys._getframe(2), []
    while True:
        if (name := frame.f_code.co_name) != "call" and name not in names:
            names.append(name)
        if "cut" in names and name == "append":  # it is the same for every kind of file
            return f"operations: {' > '.join(reversed(names))}"
        module = frame.f_globals["__name__"]
        if not module.endswith(_SHARED):
            return f"{module.rpartition('.')[2]}: {' > '.join(reversed(names))}"
        frame = frame.f_back


@contextmanager
def intercepted(left_out=None):
    """Collect the product's syncs on every simulated disk. The one that is named does nothing."""
    sites = set()

    def intercept(real):
        def sync(disk, fd):
            site = _site()
            if sys._getframe(1).f_globals["__name__"].startswith("kcode_session_history"):
                sites.add(site)
            if site != left_out:
                real(disk, fd)

        return sync

    with ExitStack() as stack:
        for name in ("sync", "sync_directory"):
            wrapped = intercept(getattr(SimulatedDisk, name))
            stack.enter_context(patch.object(SimulatedDisk, name, wrapped))
        yield sites
