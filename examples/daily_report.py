"""A projection that keeps each day's cost and tool failures in SQLite.

Run it with `python examples/daily_report.py STORE REPORT.db`. It catches up, prints the report and
exits. To keep the report current, call `run()` in place of `step()`.
"""

import sys
from contextlib import closing

from eventsourcing.persistence import Tracking
from eventsourcing.projection import Projection
from eventsourcing.sqlite import SQLiteDatastore, SQLiteTrackingRecorder

from kcode_session_history import Change, ProjectionWorker, SessionHistory
from kcode_session_history.chatend import ProviderReceipt, ToolCompleted


class DailyTotals(SQLiteTrackingRecorder):
    """The read model. A total and the feed's position change in one transaction."""

    def construct_create_table_statements(self) -> list[str]:
        return [
            *super().construct_create_table_statements(),
            "CREATE TABLE IF NOT EXISTS days (day TEXT PRIMARY KEY, nanos INT, failures INT)",
        ]

    def add(self, tracking: Tracking, day: str, nanos: int = 0, failures: int = 0) -> None:
        with self.datastore.transaction(commit=True) as cursor:
            self._insert_tracking(cursor, tracking)
            cursor.execute(
                "INSERT INTO days VALUES (?, ?, ?) ON CONFLICT (day) DO UPDATE"
                " SET nanos = nanos + excluded.nanos, failures = failures + excluded.failures",
                (day, nanos, failures),
            )

    def rows(self) -> list[tuple[str, int, int]]:
        with self.datastore.transaction(commit=False) as cursor:
            cursor.execute("SELECT * FROM days ORDER BY day")
            return [tuple(row) for row in cursor.fetchall()]


class DailyReport(Projection[DailyTotals]):
    topics = ("provider_receipt", "tool_completed")

    def process_event(self, change: Change, tracking: Tracking) -> None:
        if change.event is None or change.inherited:  # A fork's copy was counted in its source.
            return
        day = change.event.recorded_at[:10]
        match change.event.kind:
            case ProviderReceipt(provider_data={"estimatedCostUsdNanos": int(nanos)}):
                self.view.add(tracking, day, nanos=nanos)
            case ToolCompleted(outcome={"ok": False}):
                self.view.add(tracking, day, failures=1)


def main(location: str, report: str) -> None:
    with SessionHistory.open(location) as history, closing(SQLiteDatastore(report)) as database:
        totals = DailyTotals(database)
        totals.create_table()
        ProjectionWorker(history, DailyReport(totals)).step()
        for day, nanos, failures in totals.rows():
            print(f"{day}  ${nanos / 1e9:.4f}  {failures} failed tool call(s)")


if __name__ == "__main__":
    main(*sys.argv[1:3])
