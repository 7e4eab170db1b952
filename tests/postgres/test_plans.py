"""What a query reads must not depend on the size of the store. Pages are counted, not time."""

import pytest

from kcode_session_history import Phase
from kcode_session_history.infrastructure.postgres.database import Database

# Half are active, and half wait for a retry that is far off.
GROW = """
    INSERT INTO catalog
    SELECT 'more-' || n, CASE WHEN n % 2 = 0 THEN 'active' ELSE 'ingress_pending' END, age + n,
        CASE WHEN n % 2 = 1 THEN 4e15 END, false, record
    FROM (SELECT * FROM catalog LIMIT 1) AS model, generate_series(1, 10000) AS n;
    INSERT INTO catalog_keys SELECT sha256(n::text::bytea), n FROM generate_series(1, 10000) AS n;
    INSERT INTO receipts (age, archive_id, receipt)
    SELECT age, n::text::bytea, receipt
    FROM (SELECT * FROM receipts LIMIT 1) AS model, generate_series(1, 10000) AS n;
    INSERT INTO receipt_keys SELECT sha256(n::text::bytea), n FROM generate_series(1, 10000) AS n;
"""


@pytest.mark.parametrize("analyzed", [False, True])
def test_polls_pages_replays_and_opening_read_a_few_pages(
    history, open_history, session, sql, monkeypatch, analyzed
):
    history.finish(history.start(idempotency_id="1", effective_context_tokens=100).value.id)
    sql(GROW + "ANALYZE catalog, receipts" * analyzed)
    pages, rows = {}, Database.rows

    def explained(database, statement, *parameters):
        if "{schema}" in statement:
            explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}"
            plan = rows(database, explain, *parameters)[0][0][0]["Plan"]
            pages[statement] = plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
        return rows(database, statement, *parameters)

    monkeypatch.setattr(Database, "rows", explained)
    open_history()
    assert history.next_ingress() is None
    assert history.command_heads() == history.stop_heads() == []
    assert not history.start(idempotency_id="1", effective_context_tokens=100).created
    for phase in (None, Phase.ACTIVE, Phase.INGRESS_FAILED, Phase.COMPLETE):
        history.summaries(phase=phase, limit=3)
    assert len(pages) >= 10
    assert {statement: count for statement, count in pages.items() if count > 15} == {}
