"""The test case that `eventsourcing` ships for recorders, on the file log."""

import warnings
from contextlib import suppress

from eventsourcing.persistence import AggregateRecorder, StoredEvent

from kcode_session_history import ConflictError
from kcode_session_history.stores import LogHeader
from kcode_session_history.testing import file_store

with warnings.catch_warnings():  # importing it clears the filters
    from eventsourcing.tests import persistence


class Shim(AggregateRecorder):
    """A log must be made first, counts from 1, and has one topic, unlike the test case's."""

    def __init__(self, logs):
        self.logs = logs

    def insert_events(self, stored_events, **kwargs):
        for event in stored_events[:1]:
            with suppress(ConflictError):
                self.logs.create(LogHeader(str(event.originator_id), "2027-01-01T00:00:00Z"))
        return self.logs.insert_events(list(map(self.wrap, stored_events)))

    def select_events(self, originator_id, *, gt=None, lte=None, desc=False, limit=None):
        gt, lte = (None if bound is None else bound + 1 for bound in (gt, lte))
        found = self.logs.select_events(originator_id, gt=gt, lte=lte, desc=desc, limit=limit)
        return list(map(self.unwrap, found))

    def wrap(self, event):
        state = b'{"role":"%b","text":"%b"}' % (event.topic.encode(), event.state)
        return StoredEvent(event.originator_id, event.originator_version + 1, "event", state)

    def unwrap(self, event):
        topic, state = event.state.split(b'"')[3::4]
        return StoredEvent(event.originator_id, event.originator_version - 1, topic.decode(), state)


class TestFileRecorder(persistence.AggregateRecorderTestCase):
    INITIAL_VERSION = 0

    def create_recorder(self):
        store = self.enterContext(file_store())()
        self.addCleanup(store.close)
        return Shim(store.logs)
