"""Marks the sessions whose changes the feed may lack, each with an empty file.

A write looks for its session's mark, and usually finds it. A new mark is announced, so a running
reader need not list them. Marks are not synced. A note says that they are complete, and a start-up
that cannot be sure of that removes it. The feed's next reader then looks at every session.
"""

import os
from collections.abc import Callable, Collection, Iterable
from threading import RLock

from kcode_session_history.domain.checks import is_plain_id
from kcode_session_history.infrastructure.files.announcements import Announcements
from kcode_session_history.infrastructure.files.layout import Layout
from kcode_session_history.infrastructure.files.operations import Files


class Marks:
    """One process's view of the marks. A session's mark is changed only under its lock."""

    def __init__(self, files: Files, layout: Layout, list_all: Callable[[], Iterable[str]]) -> None:
        self._files, self._layout, self._list_all = files, layout, list_all
        self._note = f"{layout.marks}/.complete"
        self._notices, self._lock = Announcements(files, layout), RLock()
        self._marked: set[str] = set()
        self._unchecked: set[str] | None = None
        """What is left of a look at every session, while one is under way."""

    def mark(self, session_id: str) -> None:
        """Note that a session is about to change."""
        path = f"{self._layout.marks}/{session_id}"
        if not (self._layout.is_bare or self._files.exists(path)):
            # Before, in case we are killed. After, for a reader that lists the marks in between.
            self._notices.announce(session_id)
            self._touch(path)
            self._notices.announce(session_id)

    def marked(self) -> Collection[str]:
        """List the sessions that were marked, and that this process has not unmarked since."""
        with self._lock:
            try:
                announced = self._notices.poll()
                self._marked |= self._listed() if announced is None else announced
            except BaseException:
                self._notices.rewind()
                raise
            self._note_if_checked()
            return [*self._marked]

    def unmark(self, session_id: str) -> None:
        """Remove a session's mark."""
        self._files.remove(f"{self._layout.marks}/{session_id}")
        with self._lock:
            self._marked.discard(session_id)
            if self._unchecked:
                self._unchecked.discard(session_id)
                self._note_if_checked()
            if not self._marked:
                self._marked = set()  # An emptied set keeps its table, and is slow to go through.

    def distrust(self) -> None:
        """Make the feed's next reader look at every session."""
        self._files.remove(self._note)

    def _note_if_checked(self) -> None:
        if self._unchecked is not None and not self._unchecked:
            self._touch(self._note)
            self._unchecked = None

    def _listed(self) -> set[str]:
        if not self._files.exists(self._note):
            self._unchecked = set(filter(is_plain_id, self._list_all()))
        return {
            *filter(is_plain_id, self._files.names(self._layout.marks)),
            *(self._unchecked or ()),
        }

    def _touch(self, path: str) -> None:
        with self._files.open(path, os.O_RDWR | os.O_CREAT):
            pass
