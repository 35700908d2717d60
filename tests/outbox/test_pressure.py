"""Claims beside a flood that comes due, old statistics, and an old snapshot."""

import time
from contextlib import closing

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_actors import bulk, outbox
from django_actors.db import database
from django_actors.deliveries import delayed
from django_actors.deliveries.claim import claim
from django_actors.deliveries.claim_request import ClaimRequest
from django_actors.deliveries.fairness import FairnessState
from django_actors.deliveries.store.queues import DeliveryQueue, Due
from django_actors.models import Delivery, Message
from tests.databases.reading import copy_row, rows_read
from tests.databases.test_aborts import sql
from tests.outbox.actors import Listener
from tests.outbox.queues import DAY, HOUR, TICK, TTL, payloads, stored, succeed, take

pytestmark = pytest.mark.django_db(transaction=True)
TABLE = Delivery._meta.db_table


def claims_of_a_worker(limit, now):
    """Return a function that makes one more claim, with what a worker remembers between claims."""
    fairness = FairnessState(in_worker=True)
    request = ClaimRequest(
        node_id="w", limit=limit, ttl=TTL, channels=["echo"], fairness=fairness, now=now
    )
    return lambda: claim(database(), request).claimed


@pytest.mark.parametrize(
    ("flood_keys", "options"),
    [
        (lambda n: "a", {"fairness_key": "b"}),
        (lambda n: "a", {"fairness_key": "a", "priority": 1}),
        (lambda n: n // 150, {"fairness_key": "b"}),
        (lambda n: n, {"fairness_key": "b", "priority": 1}),
    ],
    ids=["another key", "a higher priority", "behind two floods", "behind many keys"],
)
def test_a_delayed_delivery_passes_a_flood_that_came_due_first(
    monkeypatch, t0, flood_keys, options
):
    # Waking the whole flood would take thirty claims.
    monkeypatch.setattr(delayed, "_PAGE_SIZE", 10)
    monkeypatch.setattr(delayed, "_ROWS_SEARCHED", 120)
    monkeypatch.setattr(delayed, "_REST_FACTOR", 1e6)
    monkeypatch.setattr(delayed.delayed_rows, "MAX_CROWDED_KEYS", 5)
    with bulk():
        for n in range(300):
            outbox.enqueue("echo", payload=n, run_after=t0, fairness_key=flood_keys(n))
    outbox.enqueue("echo", payload="passing", run_after=t0 + TICK, **options)
    outbox.enqueue("echo", payload="not due", run_after=t0 + DAY, **options)
    next_claim = claims_of_a_worker(10, t0 + HOUR)
    first = [payload for _ in range(4) for payload in payloads(next_claim())]
    assert "passing" in first
    rest = [payload for _ in range(27) for payload in payloads(next_claim())]
    assert sorted([*first, *rest], key=str) == sorted([*range(300), "passing"], key=str)


def test_a_key_with_a_few_rows_in_a_flood_does_not_wait_for_that_flood(monkeypatch, t0):
    monkeypatch.setattr(delayed, "_PAGE_SIZE", 20)
    with bulk():
        for n in range(200):
            key = "a" if n % 20 else "b"
            outbox.enqueue("echo", payload=key, run_after=t0, fairness_key=key)
    assert payloads(claims_of_a_worker(20, t0 + HOUR)()).count("b") == 10


@pytest.mark.databases("postgres")
def test_order_keys_are_claimed_by_index_in_a_table_that_was_analyzed_while_nearly_empty(t0):
    outbox.cancel(outbox.enqueue("echo").delivery_id)
    sql(f"VACUUM ANALYZE {TABLE}")
    with bulk():
        for n in range(4000):
            outbox.enqueue("echo", order_key=n)
    take(t0, limit=1), take(t0, limit=1)
    with transaction.atomic():
        # A claim puts a thousand new rows in order, and reads each of them a few times.
        assert rows_read(lambda: succeed(take(t0, limit=10), t0)) < 7000


def index_entries_read():
    return sql(
        "SELECT SUM(pg_stat_get_xact_tuples_returned(indexrelid)) FROM pg_index "
        f"WHERE indrelid = '{TABLE}'::regclass"
    )[0][0]


def slowly(execute, *statement):
    """Make each statement as slow as one that reads past many old versions of rows."""
    time.sleep(0.1 if "ORDER BY track" in statement[0] else 0)
    return execute(*statement)


@pytest.mark.databases("postgres")
def test_after_a_slow_claim_the_next_do_not_read_the_rows_that_a_snapshot_keeps(t0):
    with bulk():
        for n in range(1030):
            outbox.enqueue("echo", payload=n)
    sql(f"ANALYZE {TABLE}")
    next_claim = claims_of_a_worker(10, t0)
    with closing(connection.copy()) as reader, reader.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        succeed(take(t0, limit=1000), t0)
        with connection.execute_wrapper(slowly):
            next_claim()
        with transaction.atomic():
            before = index_entries_read()
            assert payloads(next_claim()) == list(range(1010, 1020))
            assert index_entries_read() - before < 200


def test_a_claim_that_resumes_still_takes_a_higher_priority_first(t0):
    for n in range(5):
        outbox.enqueue("echo", payload=n)
    next_claim = claims_of_a_worker(2, t0)
    with connection.execute_wrapper(slowly):
        assert payloads(next_claim()) == [0, 1]
    outbox.enqueue("echo", payload="urgent", priority=1)
    assert payloads(next_claim()) == ["urgent", 2]
    assert payloads(next_claim()) == [3, 4]


def test_a_claim_does_not_resume_at_an_urgent_delivery_that_is_not_due(t0):
    outbox.enqueue("echo", payload="tomorrow", priority=1, run_after=t0 + DAY)
    for n in range(5):
        outbox.enqueue("echo", payload=n)
    next_claim = claims_of_a_worker(2, t0)
    with connection.execute_wrapper(slowly):
        assert payloads(next_claim()) == [0, 1]
    outbox.enqueue("echo", payload="urgent", priority=1)
    assert payloads(next_claim()) == ["urgent", 2]


def test_an_ack_stores_many_results_and_reports_with_one_statement_each(t0):
    sent = [outbox.enqueue("echo", reply_to=Listener.ref(n).delivered) for n in range(5)]
    results = [{"n": 0}, None, "100%", "\\u0000 'é'", 4]
    with CaptureQueriesContext(connection) as captured:
        pairs = zip(take(t0), map(outbox.Success, results), strict=True)
        assert outbox.ack_many(pairs, now=t0) == []
    statements = " ".join(query["sql"] for query in captured)
    assert (statements.count("finished_at = "), statements.count("INSERT INTO")) == (1, 1)
    assert [stored(delivery).result for delivery in sent] == results
    reports = Message.objects.order_by("pk").values_list("arguments", flat=True)
    assert [arguments["report"]["result"] for arguments in reports] == results


def poll(names):
    queues = [DeliveryQueue(name, digested=False) for name in names]
    return [queue.channel for queue in Due(database(), timezone.now()).queues_with_due_rows(queues)]


def test_a_poll_of_many_channels_finds_each_that_is_due(django_assert_num_queries):
    names = ["Zulu", "é", *(f"c{n}" for n in range(30))]
    with django_assert_num_queries(1):
        assert poll(names) == []
    for due in ["c7"], ["Zulu", "é"], ["c1", "c10", "c9"]:
        Delivery.objects.all().delete()
        for name in due:
            Delivery.objects.filter(pk=outbox.enqueue("echo").pk).update(channel=name)
        assert sorted(poll(names)) == due


@pytest.mark.databases("postgres")
@pytest.mark.parametrize("status", ["pending", "in_flight"])
def test_a_poll_reads_none_of_another_channels_backlog(status):
    outbox.enqueue("echo")
    copy_row(Delivery, delivery_id="gen_random_uuid()", status=f"'{status}'")
    sql(f"ANALYZE {TABLE}")
    with transaction.atomic():
        assert rows_read(lambda: poll(["a", "b", "z"])) < 10
