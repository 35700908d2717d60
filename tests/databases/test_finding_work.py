"""A long mailbox, blocked or busy, must not hide other work from a poll."""

from datetime import timedelta
from uuid import uuid4

import pytest
import time_machine
from django.db import connection, transaction
from django.utils import timezone

from django_actors import bulk, outbox
from django_actors.db import database
from django_actors.mailbox import start_markers
from django_actors.mailbox.store import pending
from django_actors.models import Delivery, Message
from django_actors.testing import drain
from tests.testapp.actors import Journal

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def slow_retries(actors_settings):
    actors_settings(RETRY_BACKOFF=120)


def blocked(length, *, times=1_000):
    """A mailbox whose head has failed once, after a poll has seen that."""
    journal = Journal.ref("blocked")
    with transaction.atomic():
        head = journal.fail.using(max_attempts=2).enqueue("head", times=times)
        behind = [journal.write.enqueue(str(number)) for number in range(length)]
    assert drain() == 1
    return journal, head, behind


def in_sight():
    return Message.objects.filter(ready__isnull=False).count()


def an_hour_later():
    return time_machine.travel(timezone.now() + timedelta(hours=1))


def test_mail_behind_a_blocked_message_is_parked_and_so_is_later_mail():
    journal, _, _ = blocked(5)
    assert in_sight() == 0
    journal.write.enqueue("late")
    assert in_sight() == 1
    other = Journal.ref("other").write.enqueue("x")
    assert drain() == 1
    assert (in_sight(), other.outcome().status) == (0, "completed")


def test_a_long_mailbox_is_parked_in_chunks():
    journal, _, _ = blocked(0)
    with transaction.atomic():
        for _ in range(1_500):
            journal.write.enqueue("x")
    left_at_commit = []

    def watch(execute, sql, *rest):
        if sql.startswith("UPDATE"):
            transaction.on_commit(lambda: left_at_commit.append(in_sight()))
        return execute(sql, *rest)

    with connection.execute_wrapper(watch):
        drain()
        drain()
    assert 0 < left_at_commit[0] < 1_500
    assert left_at_commit[-1] == 0


@pytest.mark.parametrize(("times", "first"), [(1, ["head"]), (2, [])], ids=["completes", "dies"])
def test_parked_mail_runs_in_order_once_the_head_ends(times, first):
    journal, _, _ = blocked(300, times=times)
    with an_hour_later():
        drain()
    assert journal.snapshot().entries == [*first, *map(str, range(300))]


def test_cancelling_each_new_head_unparks_the_next():
    journal, head, behind = blocked(3)
    assert head.cancel()
    assert behind[0].cancel()
    drain()
    assert journal.snapshot().entries == ["1", "2"]


def test_a_waiter_that_runs_only_the_head_unparks_the_next():
    journal, head, _ = blocked(2, times=1)
    with an_hour_later():
        assert head.wait() == 1
    drain()
    assert journal.snapshot().entries == ["head", "0", "1"]


def test_a_cancel_that_races_the_parking_leaves_no_mailbox_parked(race):
    journals = [Journal.ref(number) for number in range(15)]
    heads = [journal.fail.enqueue(f"head {journal.actor_id}") for journal in journals]
    drain()
    for journal in journals:
        journal.write.enqueue("behind")
    drained, cancelled = race(drain, lambda: [head.cancel() for head in heads])
    assert cancelled == [True] * 15
    assert drained + drain() == 15


def test_a_flooded_actor_does_not_starve_another(spawn):
    with transaction.atomic():
        for _ in range(300):
            Journal.ref("flooded").write.enqueue("x", seconds=0.003)
        quiet = Journal.ref("quiet").write.enqueue("x")
    assert spawn.unsupervised_worker("--burst", "--threads", "1").wait() == 0
    assert set(Message.objects.values_list("status", flat=True)) == {"completed"}
    served = Message.objects.get(request_id=quiet.request_id).finished_at
    assert Message.objects.filter(finished_at__gt=served).count() > 150


def rows_read():
    with connection.cursor() as cursor:
        cursor.execute("SHOW SESSION STATUS LIKE 'Handler_read%'")
        return sum(int(value) for _, value in cursor.fetchall())


@pytest.mark.databases("mariadb", "mysql")
def test_neither_a_call_nor_a_workers_mark_reads_an_actors_finished_messages():
    journals = [Journal.ref(name) for name in "ab"]
    for journal in journals:
        journal.write("first")
    finished = Message.objects.values()
    Message.objects.bulk_create(
        Message(**row | {"id": None, "request_id": uuid4()}) for row in finished for _ in range(300)
    )

    before = rows_read()
    for journal in journals:
        journal.write("called")
        journal.write.enqueue("waiting")
    addresses = [journal.actor_address for journal in journals]
    assert [
        m.address for m in start_markers.mark_actors(database(), addresses, "worker").markers
    ] == addresses
    assert rows_read() - before < 100


@pytest.mark.databases("mariadb", "mysql")
def test_destroy_reads_each_message_a_fixed_number_of_times():
    def reads_for_each(count):
        Journal.ref("j").write("first")
        [row] = Message.objects.values()
        copies = (Message(**row | {"id": None, "request_id": uuid4()}) for _ in range(count))
        Message.objects.bulk_create(copies, batch_size=500)
        before = pages_read()
        assert Journal.ref("j").destroy()
        return (pages_read() - before) / count

    assert reads_for_each(8_000) < 1.5 * reads_for_each(2_000)


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.parametrize("actor_ids", ["a", "ab"])
def test_the_front_of_long_mailboxes_is_read_without_the_rest(actor_ids):
    journals = [Journal.ref(actor_id) for actor_id in actor_ids]
    with bulk():
        for journal in journals * 2000:
            journal.write.enqueue("x")
    read = pending.MailboxRead(database(), [journal.actor_address for journal in journals], 10)
    before = index_entries_read()
    read.messages(database().execute_together(*read.statements))
    assert index_entries_read() - before < 50


def index_entries_read():
    with connection.cursor() as cursor:
        cursor.execute("SHOW SESSION STATUS LIKE 'Handler_read_next'")
        return int(cursor.fetchone()[1])


def pages_read():
    with connection.cursor() as cursor:
        cursor.execute("SHOW GLOBAL STATUS LIKE 'Innodb_buffer_pool_read_requests'")
        return int(cursor.fetchone()[1])


@pytest.mark.databases("postgres")
@pytest.mark.parametrize("analyzed", [False, True])
def test_a_claim_reads_no_more_beside_a_long_stuck_order_key(analyzed):
    def pages():
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT SUM(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class WHERE relname IN "
                "('django_actors_delivery', 'actors_delivery_track', 'actors_delivery_queue')"
            )
            return int(cursor.fetchone()[0])

    def pages_for_a_claim_after_another(count):
        with bulk():
            for _ in range(count):
                outbox.enqueue("echo", order_key="stuck")
        with connection.cursor() as cursor:
            cursor.execute("ANALYZE django_actors_delivery" if analyzed else "SELECT 1")
        Delivery.objects.claim(node_id="n", ttl="1h")
        outbox.enqueue("echo")
        with transaction.atomic():
            before = pages()
            assert len(Delivery.objects.claim(node_id="n", ttl="1h", channels="echo")) == 1
            return pages() - before

    assert 1.5 * pages_for_a_claim_after_another(1000) > pages_for_a_claim_after_another(7000)


def test_a_backlog_of_slow_turns_is_read_about_as_it_is_run(monkeypatch):
    with transaction.atomic():
        for _ in range(20):
            Journal.ref("slow").write.enqueue("x", seconds=0.03)
    read, messages = [], pending.MailboxRead.messages

    def counting(self, results):
        read.append(len(results[0]))
        return messages(self, results)

    monkeypatch.setattr(pending.MailboxRead, "messages", counting)
    assert drain() == 20
    assert max(read[1:]) == 2
