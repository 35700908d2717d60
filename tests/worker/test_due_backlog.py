"""When more messages are due than fit in a page, priority, fairness and mailbox order hold."""

import random
from datetime import timedelta

import pytest
import time_machine
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_actors import bulk
from django_actors.db import database
from django_actors.mailbox.store import polls
from django_actors.mailbox.timers import wake_due
from django_actors.models import Message
from django_actors.testing import drain
from tests.actors.scripted import Scripted
from tests.databases.reading import copy_row, rows_read
from tests.testapp.actors import Journal
from tests.worker.chores import burst

pytestmark = pytest.mark.django_db(transaction=True)

PAGE = 40


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr("django_actors.mailbox.timers.PAGE_SIZE", PAGE)


def schedule(kind, actor_id, entry="", *, minutes=1, priority=0):
    options = {"run_after": timedelta(minutes=minutes), "priority": priority}
    return kind.ref(actor_id).write.using(**options).enqueue(entry)


def flood(kind, count=2 * PAGE, **options):
    with bulk():
        for number in range(count):
            schedule(kind, f"flood-{number}", **options)


def an_hour_later():
    return time_machine.travel(timezone.now() + timedelta(hours=1))


def woken(kind, **filters):
    return Message.objects.filter(actor_type=kind.actor_type, status="pending", **filters).count()


def test_an_urgent_message_and_another_type_are_woken_with_the_first_page():
    flood(Journal)
    schedule(Journal, "urgent", minutes=2, priority=5)
    schedule(Scripted, "other", minutes=3)
    schedule(Scripted, "not yet due", minutes=90)
    with an_hour_later():
        assert wake_due(database()) <= PAGE
    assert (woken(Journal, actor_id="urgent"), woken(Scripted)) == (1, 1)


def test_types_share_a_page_equally_and_a_lower_priority_gets_only_a_little():
    flood(Journal, priority=-1)
    flood(Journal, minutes=2)
    flood(Scripted, minutes=3)
    Message.objects.filter(priority=-1).update(actor_id="lower")
    with an_hour_later():
        wake_due(database())
    assert woken(Journal, priority=0) == woken(Scripted) == PAGE / 2
    assert woken(Journal, priority=-1) == PAGE / 4


def test_an_actors_messages_join_behind_its_mailbox_in_due_order_whatever_their_priorities():
    chance, expected = random.Random(1), {name: ["first"] for name in "abc"}
    start, sent = timezone.now(), []
    with bulk():
        for number in range(4 * PAGE):
            name, minutes = chance.choice("abc"), chance.randrange(1, 20)
            options = {
                "run_after": start + timedelta(minutes=minutes),
                "priority": chance.choice([-1, 0, 0, 0, 7]),
            }
            Journal.ref(name).write.using(**options).enqueue(str(number))
            sent.append((minutes, number, name))
        for name in expected:
            Journal.ref(name).write.enqueue("first")
    # Release 0.2 stored the priority 0 as NULL.
    Message.objects.filter(priority=0, actor_id="a").update(priority=None)
    for _, number, name in sorted(sent):
        expected[name].append(str(number))
    with an_hour_later():
        drain()
    assert {name: Journal.ref(name).snapshot().entries for name in expected} == expected


def test_a_page_of_many_actors_takes_no_more_statements_than_a_page_of_few():
    def statements(actors):
        flood(Journal, actors)
        with an_hour_later(), CaptureQueriesContext(connection) as queries:
            assert wake_due(database()) == actors
        return len(queries)

    assert statements(2) >= statements(PAGE - 1)


@pytest.mark.databases("postgres")
@pytest.mark.parametrize("is_analyzed", [False, True])
def test_the_rows_that_a_page_reads_do_not_grow_with_the_backlog(is_analyzed):
    schedule(Journal, "flood")
    copy_row(Message, 5000, request_id="gen_random_uuid()", actor_id="'flood-' || n")
    schedule(Journal, "urgent", minutes=2, priority=5)
    schedule(Scripted, "other", minutes=3)
    if is_analyzed:
        connection.cursor().execute(f"ANALYZE {Message._meta.db_table}")
    with an_hour_later(), transaction.atomic():
        assert rows_read(lambda: polls.ready_and_next_due(database())) < 10
        assert rows_read(lambda: wake_due(database())) < 10 * PAGE


def test_an_urgent_message_does_not_wait_for_the_earlier_messages_of_another_actor():
    with bulk():
        for _ in range(3 * PAGE):
            schedule(Journal, "behind")
    schedule(Journal, "behind", minutes=2, priority=5)
    schedule(Journal, "free", minutes=3, priority=5)
    with an_hour_later():
        wake_due(database())
    assert woken(Journal, actor_id="free") == 1
    assert woken(Journal, actor_id="behind", priority=5) == 0


def test_a_burst_does_not_exit_during_the_pause_between_two_pages(monkeypatch, settings):
    settings.DJANGO_ACTORS = {**settings.DJANGO_ACTORS, "POLL_INTERVAL": 0.2}
    monkeypatch.setattr("django_actors.mailbox.timers.PAGE_SIZE", 10)
    monkeypatch.setattr("django_actors.worker.turns._REST_AFTER_WAKING", 1e9)
    # This message stays ready, since the worker does not serve its type.
    Scripted.ref("other").write.enqueue("")
    flood(Journal, 30)
    with an_hour_later():
        burst(f"--type={Journal.actor_type}")
    assert Message.objects.filter(status="completed").count() == 30
