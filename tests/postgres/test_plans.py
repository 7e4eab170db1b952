"""What a call reads must not depend on the size of the store. Pages are counted, not time."""

import pytest

from kcode_session_history import Phase, SessionHistory
from kcode_session_history.infrastructure.postgres.postgres_store import PostgresStore

# Half are active, and half are pending.
GROW = """
    INSERT INTO catalog
    SELECT 'more-' || n, CASE WHEN n % 2 = 0 THEN 'active' ELSE 'ingress_pending' END, age + n,
        CASE WHEN n % 2 = 1 THEN {due} END, false, record
    FROM (SELECT * FROM catalog LIMIT 1) AS model, generate_series({numbers}) AS n;
    INSERT INTO catalog_keys SELECT sha256(n::text::bytea), n FROM generate_series({numbers}) AS n;
    INSERT INTO receipts (age, archive_id, receipt)
    SELECT age, n::text::bytea, receipt
    FROM (SELECT * FROM receipts LIMIT 1) AS model, generate_series({numbers}) AS n;
    INSERT INTO receipt_keys SELECT sha256(n::text::bytea), n FROM generate_series({numbers}) AS n;
"""
PAGES_READ = """
    SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
    WHERE relnamespace = '{schema}'::regnamespace
"""


@pytest.mark.parametrize("due", ["4e15", "0"], ids=["idle", "backlog"])
@pytest.mark.parametrize("analyzed", ["never", "while small", "when large"])
def test_polls_pages_replays_and_opening_read_a_few_pages(postgres_url, sql, analyzed, due):
    def start():
        return history.start(idempotency_id="1", effective_context_tokens=100)

    def pages_read(call):
        with store.transaction():
            before = store.database.value(PAGES_READ)
            call()
            return store.database.value(PAGES_READ) - before

    store = PostgresStore(postgres_url)
    with SessionHistory(store) as history:
        history.finish(start().value.id)
        history.create_session(effective_context_tokens=100)
        calls = {
            "open": lambda: SessionHistory(store),
            "next_ingress": history.next_ingress,
            "command_heads": history.command_heads,
            "stop_heads": history.stop_heads,
            "replay": start,
            "page": lambda: store.catalog.page(None, None, 3),
            "page of a phase": lambda: history.summaries(phase=Phase.INGRESS_FAILED, limit=3),
            "page of receipts": lambda: history.summaries(phase=Phase.COMPLETE, limit=3),
        }
        sql("ALTER TABLE catalog SET (autovacuum_enabled = false)")
        sql(GROW.format(numbers="1, 20", due=due))
        if analyzed == "while small":
            sql("ANALYZE catalog, catalog_keys, receipts, receipt_keys")
        for call in [*calls.values()] * 12:  # often enough for the server to keep its plans
            call()
        sql(GROW.format(numbers="21, 6000", due=due))
        if analyzed == "when large":
            sql("ANALYZE catalog, catalog_keys, receipts, receipt_keys")
        pages = {name: pages_read(call) for name, call in calls.items()}
    assert {name: count for name, count in pages.items() if not 0 < count <= 30} == {}
