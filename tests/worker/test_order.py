"""Which actor runs next, at one priority."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_actors import bulk
from django_actors.db import database
from django_actors.mailbox import start_markers
from django_actors.mailbox.scheduler import NEW_ACTOR_STRIDE, ActorScheduler, BatchCosts
from django_actors.mailbox.timers import wake_due
from django_actors.models import Message
from django_actors.worker.pool import Pool
from tests.worker.chores import Chore, Errand, burst, hours_later, ran, send

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


def test_a_fan_out_to_one_type_holds_up_no_other():
    with transaction.atomic():
        for number in range(200):
            send(number)
        send("other", kind=Errand)
    burst()
    assert (len(ran), ran.index("other")) == (201, 1)


def test_a_type_with_quick_turns_is_not_held_to_the_pace_of_a_slow_one():
    with transaction.atomic():
        for number in range(5):
            send(number, label="slow", seconds=0.4)
        for number in range(10):
            send(number, kind=Errand, label="quick")
    burst()
    assert ran[-2:] == ["slow", "slow"]


def types_taken(scheduler, steps):
    taken = (scheduler.next_actors(database(), 1)[0] for _ in range(steps))
    return "".join(address.actor_type.removeprefix("order.")[0] for address in taken)


@pytest.mark.parametrize(
    ("chore", "errand"), [(0.5, 0.125), (3600, 0.25)], ids=["by time", "up to a second a visit"]
)
def test_types_get_equal_time(chore, errand):
    scheduler = ActorScheduler({"order.Chore", "order.Errand"})
    scheduler.costs.record("order.Chore", chore)
    scheduler.costs.record("order.Errand", errand)
    send("a"), send("a", kind=Errand)
    assert types_taken(scheduler, 11) == "CEEEECEEEEC"


def test_a_type_saves_up_no_time_while_it_is_idle():
    scheduler = ActorScheduler({"order.Chore", "order.Errand"})
    send("a")
    assert types_taken(scheduler, 10) == "C" * 10
    send("a", kind=Errand)
    assert types_taken(scheduler, 5) == "ECECE"


def test_urgent_mail_does_not_use_up_the_share_of_its_types_other_mail():
    scheduler, urgent = (
        ActorScheduler({"order.Chore", "order.Errand"}),
        Chore.ref("u").actor_address,
    )
    send("u", 1), send("chore"), send("errand", kind=Errand)
    taken = []
    for _ in range(4):
        assert scheduler.next_actors(database(), 1) == [urgent]
        taken += scheduler.next_actors(database(), 1, skip={urgent})
    assert sorted(address.actor_id for address in taken) == ["chore"] * 2 + ["errand"] * 2


@pytest.mark.parametrize("has_run", [True, False])
def test_a_type_does_not_wait_for_as_many_as_were_given_back(has_run):
    scheduler = ActorScheduler({"order.Chore", "order.Errand"})
    with transaction.atomic():
        for number in range(20):
            send(number)
    _, *unstarted = scheduler.next_actors(database(), 20)
    send("a", kind=Errand)
    errand = scheduler.next_actors(database(), 1, in_progress=unstarted)
    scheduler.give_back(unstarted if has_run else unstarted + errand)
    assert types_taken(scheduler, 2) == ("CE" if has_run else "EC")


def test_actors_that_are_given_back_lose_neither_their_time_nor_their_place():
    scheduler = ActorScheduler({"order.Chore", "order.Errand"})
    for actor_id in "abc":
        send(actor_id), send(actor_id, kind=Errand)
    first, *unstarted = scheduler.next_actors(database(), 4)
    scheduler.give_back(unstarted[:2])
    scheduler.give_back(unstarted[2:])
    assert scheduler.next_actors(database(), 3, in_progress={first}) == unstarted


def test_a_slow_type_that_was_marked_beside_another_runs_before_that_ones_next_turn(monkeypatch):
    """A worker that has just had quick turns marks ahead, and gives back what it cannot start."""
    monkeypatch.setattr(Pool, "free_slots", lambda pool: 0 if len(pool) else 2)
    monkeypatch.setattr(BatchCosts, "of", lambda costs, actor_type: 1)
    with transaction.atomic():
        for actor_id in "ab":
            send(actor_id, label=f"C{actor_id}", seconds=0.5)
            send(actor_id, kind=Errand, label=f"E{actor_id}", seconds=0.5)
    burst("--only=messages")
    assert ran == ["Ca", "Ea", "Cb", "Eb"]


@pytest.mark.databases("sqlite")
def test_an_actor_keeps_its_place_while_another_writer_has_the_database(monkeypatch):
    reserve = start_markers.mark_actors

    def beside_a_writer_once(*arguments):
        monkeypatch.undo()
        with closing(sqlite3.connect(connection.settings_dict["NAME"])) as other:
            other.execute("BEGIN IMMEDIATE")
            return reserve(*arguments)

    monkeypatch.setattr(start_markers, "mark_actors", beside_a_writer_once)
    send("a"), send("b")
    burst()
    assert ran == ["a", "b"]


def test_a_worker_keeps_to_its_types():
    send("chore"), send("errand", -1, Errand)
    burst("--type", " ORDER.errand")
    assert ran == ["errand"]
    burst(type="order.Chore")
    assert ran == ["errand", "chore"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--type=order.Chores"], "Did you mean order.Chore"),
        (["--type=order.Chore", "--only=deliveries"], "no effect"),
    ],
)
def test_a_type_that_makes_no_sense_is_refused(arguments, complaint):
    with pytest.raises(CommandError, match=complaint):
        burst(*arguments)


def test_one_step_finds_each_free_actor_once_among_long_mailboxes():
    with transaction.atomic():
        for actor_id in "abcde":
            for _ in range(60):
                send(actor_id)
    scheduler, address = ActorScheduler({"order.Chore"}), lambda name: Chore.ref(name).actor_address
    steps = [scheduler.next_actors(database(), 2, {address("b")}, {address("d")}) for _ in range(3)]
    assert ["".join(a.actor_id for a in found) for found in steps] == ["ac", "ea", "ce"]


@pytest.mark.parametrize("ahead", [1, 60], ids=["within a page", "past a page"])
def test_a_stream_of_ever_higher_ids_starves_no_lower_one(ahead):
    scheduler, ids = ActorScheduler({"order.Chore"}), (f"order-{n}" for n in range(1000, 2000))
    with transaction.atomic():
        for _ in range(ahead + 1):
            send(next(ids))
    taken = scheduler.next_actors(database(), 1)
    send("order-0")
    for _ in range(ahead + 1):
        send(next(ids))
        taken += scheduler.next_actors(database(), 1)
    assert taken[-1].actor_id == "order-0"


@pytest.mark.parametrize("backlog", [1, 60], ids=["within a page", "past a page"])
@pytest.mark.parametrize("scheduled", [False, True], ids=["sent", "coming due"])
def test_a_stream_of_ids_that_sort_earlier_starves_no_older_mail(backlog, scheduled):
    """As text, 1000 to 8999 all come before 999."""
    scheduler, ids = ActorScheduler({"order.Chore"}), range(1000, 1000 + 2 * backlog + 3)
    with transaction.atomic():
        for actor_id in 999, *ids[: backlog + 1]:
            send(actor_id)
        for hours, actor_id in enumerate(ids[backlog + 1 :] if scheduled else [], 1):
            Chore.ref(actor_id).do.using(run_after=timedelta(hours=hours)).enqueue()
    taken = scheduler.next_actors(database(), 1)
    for hours, actor_id in enumerate(ids[backlog + 1 :], 1):
        with hours_later(hours):
            assert wake_due(database()) if scheduled else send(actor_id)
            taken += scheduler.next_actors(database(), 1)
    ahead = [address.actor_id for address in taken].index("999")
    assert ahead == backlog + 1 + backlog // NEW_ACTOR_STRIDE


def test_a_fan_out_in_the_middle_of_a_round_is_not_read_whole_to_find_one_actor():
    scheduler = ActorScheduler({"order.Chore"})
    send("a"), send("z")
    scheduler.next_actors(database(), 1)
    with bulk():
        for number in range(1000):
            send(f"m{number}")
    with CaptureQueriesContext(connection) as queries:
        taken = scheduler.next_actors(database(), 1)
    assert 0 < len(queries) < 8
    for _ in range(20):
        taken += scheduler.next_actors(database(), 1)
    assert taken[-1].actor_id == "z"


def test_mail_from_a_host_whose_clock_is_ahead_misses_one_round_at_most():
    scheduler = ActorScheduler({"order.Chore"})
    send("a"), send("b")
    with hours_later(1):
        send("c")
    assert [scheduler.next_actors(database(), 1)[0].actor_id for _ in range(5)] == list("ababc")


def test_a_stream_from_such_a_host_starves_no_older_mail():
    scheduler, taken = ActorScheduler({"order.Chore"}), []
    send(999)
    for actor_id in range(1000, 1003):
        with hours_later(1):
            send(actor_id)
        taken += scheduler.next_actors(database(), 1)
    assert taken[1].actor_id == "999"


@pytest.mark.databases("postgres")
def test_a_poll_reads_one_page_of_a_table_that_was_never_analyzed():
    table, reads = Message._meta.db_table, []

    def explain(execute, sql, params, many, context):
        execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", params, many, context)
        plans = [context["cursor"].fetchone()[0][0]["Plan"]]
        for plan in plans:
            plans += plan.get("Plans", [])
            reads.append(plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0))
        return execute(sql, params, many, context)

    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"DELETE FROM pg_statistic WHERE starelid = '{table}'::regclass")
        cursor.execute(
            f"INSERT INTO {table} (request_id, actor_type, actor_id, operation, arguments, status, "
            "created_at, position, ready) SELECT gen_random_uuid(), 'order.Chore', n, 'do', '{}', "
            "'pending', now(), 0, 1 FROM generate_series(1, 30000) n"
        )
        with connection.execute_wrapper(explain):
            assert len(ActorScheduler({"order.Chore"}).next_actors(database(), 200)) == 200
    assert 0 < max(reads) <= 1000
