"""What it costs a worker to find messages, and to hear of new work."""

import threading
from contextlib import closing, contextmanager
from queue import SimpleQueue
from uuid import uuid4

import pytest
from django.db import connection, connections, transaction
from django.test.utils import CaptureQueriesContext

from django_actors import outbox
from django_actors.db import database
from django_actors.db.listener import listen_for_notifications
from django_actors.db.postgresql import PostgreSQL
from django_actors.db.tables import DELIVERY, MESSAGE
from django_actors.logs import worker_logger
from django_actors.mailbox.ready_index import GAPS_PER_SEARCH
from django_actors.mailbox.scheduler import ActorScheduler
from django_actors.mailbox.start_markers import mark_actors
from django_actors.models import Message
from django_actors.registry import get_channel
from django_actors.worker.loop import RACES_BEFORE_DELAY
from django_actors.worker.process_state import ProcessState
from django_actors.worker.sends import SendLoop
from django_actors.worker.thread_group import ThreadGroup
from django_actors.worker.turns import TurnLoop
from tests.worker.chores import Chore, send

pytestmark = pytest.mark.django_db(transaction=True)

TYPES = [f"T{number:03}" for number in range(200)]


def fill(actor_types, actors, priority=0):
    """Give that many actors of each type a message."""
    send("pattern", priority)
    [row] = Message.objects.filter(actor_id="pattern").values()
    Message.objects.filter(actor_id="pattern").delete()
    Message.objects.bulk_create(
        Message(**row | {"id": None, "request_id": uuid4(), "actor_type": name, "actor_id": id_})
        for name in actor_types
        for id_ in (f"{priority}-{number:04}" for number in range(actors))
    )


def with_quick_turns(actor_types):
    """Return a scheduler that has seen five actors of any type fit in the time of one batch."""
    scheduler = ActorScheduler(actor_types)
    for name in actor_types:
        scheduler.costs.record(name, 0.0049)
    return scheduler


def test_a_search_sends_no_statement_for_each_busy_type():
    fill(TYPES, 6)
    scheduler = with_quick_turns(TYPES)
    scheduler.next_actors(database(), 20)

    with CaptureQueriesContext(connection) as queries:
        found = scheduler.next_actors(database(), 20)

    assert [address.actor_type for address in found] == sorted(TYPES[4:8] * 5)
    assert len(queries) <= 1 + 2 * 4


def test_a_new_type_is_found_among_many_busy_and_idle_types():
    busy, new = TYPES[:60:2], TYPES[55]
    fill(busy, 1)
    scheduler = ActorScheduler(TYPES)
    for _ in busy:
        scheduler.next_actors(database(), 1)
    fill([new], 1)

    searches = -(-len(busy) // GAPS_PER_SEARCH)
    found = [scheduler.next_actors(database(), 1)[0] for _ in range(searches)]

    assert new in [address.actor_type for address in found]


def test_a_new_type_is_found_at_once_when_the_busy_types_have_run_out():
    fill(TYPES[:60:2], 1)
    scheduler = ActorScheduler(TYPES)
    scheduler.next_actors(database(), 1)
    Message.objects.all().delete()
    fill([TYPES[55]], 1)
    fill([TYPES[0]], 1, priority=-1)

    assert scheduler.next_actors(database(), 1)[0].actor_type == TYPES[55]


@pytest.mark.databases("postgres")
@pytest.mark.not_on_citus("it counts the pages that one server reads")
def test_a_search_does_not_read_again_what_has_run_while_a_snapshot_is_held():
    db, scheduler = database(), with_quick_turns(TYPES[:2])
    pages = (
        "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class "
        "WHERE relname LIKE '%%actors_message%%'"
    )

    def pages_to_find(count):
        with transaction.atomic():
            [(before,)] = db.rows(pages)
            found = scheduler.next_actors(db, count)
            [(after,)] = db.rows(pages)
        Message.objects.filter(actor_id__lte=found[-1].actor_id).update(ready=None)
        return after - before

    fill(TYPES[:1], 2000)
    with closing(connection.copy()) as reader, reader.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        _, early, _, late = map(pages_to_find, [5, 5, 1900, 5])

    assert late <= early + 2


def test_a_notification_of_work_that_another_worker_took_costs_one_query(settings):
    settings.DJANGO_ACTORS = {**settings.DJANGO_ACTORS, "POLL_INTERVAL": 60}
    loop = TurnLoop(ThreadGroup("default", "worker", ProcessState(burst=False)), TYPES, 4, None)
    while loop.step(database()) < 60:
        pass

    loop.notify()
    with CaptureQueriesContext(connection) as queries:
        pause = loop.step(database())

    assert len(queries) == 1
    # No quick polls follow, and the regular poll, which learns of due times, is not put off.
    assert 30 < pause < 60


@pytest.mark.databases("postgres")
@pytest.mark.parametrize("actors", [1, RACES_BEFORE_DELAY], ids=["one race", "many races"])
def test_a_worker_that_keeps_losing_races_lets_others_go_first(monkeypatch, actors):
    group, timers = ThreadGroup("default", "worker", ProcessState(burst=False)), []
    loop = TurnLoop(group, {Chore.actor_type}, 4, None)
    for number in range(RACES_BEFORE_DELAY):
        send(number % actors)
        mark_actors(database(), [Chore.ref(number % actors).actor_address], "another worker")
        loop.step(database())
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer.function))

    loop.notify(), loop.notify()

    assert (loop.woken.is_set(), len(timers)) == ((True, 0) if actors == 1 else (False, 1))
    for look in timers:
        look()
    assert loop.woken.is_set()


def test_an_ack_makes_a_worker_look_for_the_messages_that_the_send_enqueued(eventually):
    # These loops have no listener, as behind a pooler.
    group = ThreadGroup("default", "worker", ProcessState(burst=False))
    with closing(SendLoop(group, [get_channel("echo")])) as sends:
        turns = TurnLoop(group, TYPES, 4, sends)
        outbox.enqueue("echo")
        eventually(lambda: (sends.step(database()), group.ended_work_count)[1])

    assert turns.woken.is_set()


@contextmanager
def listening(eventually):
    """Listen as a worker does. The block gets a queue of the tables that have new work."""
    tables, stop, checks = SimpleQueue(), threading.Event(), []

    def should_stop():
        checks.append(1)
        return stop.is_set()

    def listen():
        listen_for_notifications("default", tables.put, should_stop, worker_logger, may_probe=True)
        connections.close_all()

    thread = threading.Thread(target=listen)
    thread.start()
    try:
        # The listener asks once before it connects, and again when it is ready.
        eventually(lambda: len(checks) > 1)
        yield tables
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("table", [MESSAGE, DELIVERY])
def test_a_worker_hears_which_table_has_new_work(eventually, monkeypatch, table):
    monkeypatch.setattr(PostgreSQL, "_last_notified", {})
    with listening(eventually) as tables:
        send("a") if table == MESSAGE else outbox.enqueue("echo")
        assert tables.get(timeout=15) == table


@pytest.mark.databases("postgres")
def test_a_notification_is_repeated_for_what_its_sender_enqueues_next(eventually, monkeypatch):
    monkeypatch.setattr(PostgreSQL, "_last_notified", {})
    with listening(eventually) as tables:
        send("a")
        assert [tables.get(timeout=15), tables.get(timeout=15)] == [MESSAGE, MESSAGE]
