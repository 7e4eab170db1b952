"""`ProjectionWorker` and `notification_log`, with `eventsourcing`'s own classes."""

import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar
from uuid import UUID

import pytest
from eventsourcing.persistence import IntegrityError, Notification
from eventsourcing.popo import POPOTrackingRecorder
from eventsourcing.projection import Projection
from eventsourcing.system import NotificationLogReader

from examples import daily_report
from kcode_session_history import ProjectionWorker, SessionHistory
from kcode_session_history.chatend import BoxOwner, Note, SourceTerminated, ToolInvoked
from kcode_session_history.stores import MemoryStore
from kcode_session_history.testing import FakeClock
from tests.context.support import ANTHROPIC, call, user
from tests.lifecycle.support import active, say

with warnings.catch_warnings():  # Importing it clears the filters.
    from eventsourcing.tests import persistence


class Positions(Projection):
    topics = ("box_created",)
    fails_at = None

    def __init__(self, view, seen):
        super().__init__(view)
        self.seen = seen

    def process_event(self, change, tracking):
        if change.position == self.fails_at:
            raise IntegrityError("a row of the view's own")
        self.view.insert_tracking(tracking)
        self.seen.append(change.position)


def test_a_projection_gets_each_change_once_across_failures_and_restarts(history, session):
    for _ in range(3):
        session.create_box("Said", BoxOwner.USER, "text")
    history.request_ingress(session.id)
    view, seen = POPOTrackingRecorder(), []
    failing = Positions(view, seen)
    failing.fails_at = 3
    with pytest.raises(IntegrityError):
        ProjectionWorker(history, failing).run()

    worker = ProjectionWorker(history, Positions(view, seen))
    assert (worker.step(), worker.step(), seen) == (2, 0, [2, 3, 4])
    assert view.max_tracking_id(worker.APPLICATION_NAME) == history.last_position() == 5


def test_two_workers_on_one_view_share_the_changes(history, session):
    view, seen = POPOTrackingRecorder(), []
    workers = [ProjectionWorker(history, Positions(view, seen)) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(worker.run) for worker in workers]
        try:
            for _ in range(50):
                session.create_box("Said", BoxOwner.USER, "text")
            view.wait(ProjectionWorker.APPLICATION_NAME, history.last_position(), timeout=20)
        finally:
            for worker in workers:
                worker.stop()
    assert [run.result() for run in runs] == [None, None]
    assert sorted(seen) == list(range(2, 52))


def test_the_example_counts_each_cost_and_failure_once(tmp_path, capsys):
    clock, arguments = FakeClock(), (str(tmp_path / "data"), str(tmp_path / "report.db"))
    with SessionHistory.open(arguments[0], clock=clock) as history:
        session = history.create_session(effective_context_tokens=9000)
        session.add_messages([user("Go."), call(ANTHROPIC, "a")], format=ANTHROPIC)
        session.record_usage({"input_tokens": 1000}, model="claude-sonnet-4-5")
        daily_report.main(*arguments)
        clock.advance(86_400)
        session.repair_unfinished_tools()
        history.finish(history.fork(session.id).id)
    capsys.readouterr()
    daily_report.main(*arguments)

    assert capsys.readouterr().out.splitlines() == [
        "2027-01-01  $0.0030  0 failed tool call(s)",
        "2027-01-02  $0.0000  1 failed tool call(s)",
    ]


def test_the_stock_reader_and_subscription_go_through_the_log(history):
    say(history, id := active(history))
    log = history.notification_log
    found = [(it.id, it.topic, it.state) for it in NotificationLogReader(log).read(start=1)]
    assert found == [(1, "start", b""), (2, "box_created", history.stored_json(id)[0])]
    assert log["3,10"].items == []
    with log.recorder.subscribe(gt=2, topics=["complete"]) as notifications:
        threading.Thread(target=history.finish, args=[id]).start()
        assert next(notifications).id == log.recorder.max_notification_id()


class Shim:
    """Writes the test case's events through sessions, and hides the positions of their starts."""

    KINDS: ClassVar = {
        "topic1": lambda text: Note(label=text),
        "topic2": lambda text: SourceTerminated(reason=text),
        "topic3": lambda text: ToolInvoked(tool_instance="a", tool_name=text),
    }

    def __init__(self):
        self.ids, self.positions = [], []
        self.history = SessionHistory(MemoryStore(), ids=self.ids.pop)
        self.recorder, self.sessions = self.history.notification_log.recorder, {}
        self.types = {topic: make("a").type for topic, make in self.KINDS.items()}

    def insert_events(self, events):
        for event in events:
            if (id := event.originator_id) not in self.sessions:
                self.ids.append(id)
                self.sessions[id] = self.history.create_session(effective_context_tokens=1000)
            if self.sessions[id].state.next_id != event.originator_version:
                raise IntegrityError
            self.sessions[id].record(self.KINDS[event.topic](event.state.decode()))
            self.positions.append(self.recorder.max_notification_id())
        return list(range(len(self.positions) - len(events) + 1, len(self.positions) + 1))

    def select_events(self, id):
        return self.recorder.select_events(id)

    def max_notification_id(self):
        return self.recorder.max_notification_id() and self.rank(
            self.recorder.max_notification_id()
        )

    def select_notifications(self, start, limit, stop=None, topics=(), **options):
        start, stop = (it and self.positions[it - 1] for it in (start, stop))
        types = [self.types[it] for it in topics or self.types]
        return [
            *map(
                self.unwrap,
                self.recorder.select_notifications(start, limit, stop, types, **options),
            )
        ]

    def rank(self, position):
        return self.positions.index(position) + 1

    def unwrap(self, found):
        (topic,) = (topic for topic, type in self.types.items() if type == found.topic)
        state = re.search(rb"state\d", found.state)[0]
        id = UUID(found.originator_id)
        return Notification(id, found.originator_version, topic, state, self.rank(found.id))


def test_the_case_that_eventsourcing_ships_for_reading_an_application_recorder():
    class Case(persistence.ApplicationRecorderTestCase):
        def create_recorder(self):
            return Shim()

    Case().test_insert_select()
