"""Callers of a busy actor: their order, who runs their turn, and what they cost a worker."""

import threading
import time
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar

import pytest
from django.db import connection, transaction

import django_actors
from django_actors.db import database
from django_actors.exceptions import ActorBusy, CallTimeout
from django_actors.mailbox import wait_lock
from django_actors.mailbox.earlier_messages import EarlierMessages
from django_actors.mailbox.store import instances
from django_actors.mailbox.store.instances import LockIf
from django_actors.mailbox.timers import wake_due
from django_actors.models import Instance, Message, Worker
from django_actors.testing import drain
from django_actors.timing import clock
from tests.actors.connections import PATIENCE, elsewhere, in_background, uncommitted
from tests.actors.scripted import Scripted, step
from tests.harness.concurrency import eventually
from tests.testapp.actors import Journal

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.databases("postgres", "mariadb", "mysql"),
]
in_and_out = pytest.mark.parametrize(
    "scope", [nullcontext, transaction.atomic], ids=["alone", "in-atomic"]
)
who = ContextVar("who", default="nobody")

IN_LINE = {
    "postgresql": "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted",
    "mysql": "SELECT count(*) FROM information_schema.processlist WHERE state = 'User lock'",
}


def waiting(actor):
    """Return how many hold, or queue for, the wait lock of the actor."""
    with connection.cursor() as cursor:
        cursor.execute(IN_LINE[connection.vendor])
        return cursor.fetchone()[0] + instances.has_waiters(database(), actor.actor_address)


def queue_up(stack, actor, functions):
    futures = []
    for number, function in enumerate(functions, 1):
        futures.append(stack.enter_context(in_background(function)))
        eventually(lambda number=number: waiting(actor) == number)
    return futures


def writing(actor, entry, scope=nullcontext):
    def write():
        with scope():
            return actor.write.using(timeout=PATIENCE)(entry)

    return write


@pytest.mark.parametrize("inside", ["none", "all", "every other"])
def test_callers_are_served_in_the_order_in_which_they_came(inside):
    journal = Journal.ref("j")
    journal.write("first")
    atomic = {"none": [], "all": range(6), "every other": range(0, 6, 2)}[inside]
    calls = [
        writing(journal, str(n), transaction.atomic if n in atomic else nullcontext)
        for n in range(6)
    ]
    with ExitStack() as stack, uncommitted(lambda: journal.write("held")):
        queue_up(stack, journal, calls)
        assert Message.objects.count() == 1
    assert journal.snapshot().entries == ["first", "held", *"012345"]


@in_and_out
def test_a_transaction_that_holds_an_actor_does_not_queue_behind_its_own_waiters(scope):
    journal = Journal.ref("j")
    journal.write("first")
    with ExitStack() as stack, transaction.atomic():
        journal.write("a")
        queue_up(stack, journal, [writing(journal, "waiter", scope)])
        journal.write.enqueue("b")
        journal.write.using(timeout=0)("c")
        journal.write.using(timeout=0)("d")
    assert journal.snapshot().entries == ["first", *"abcd", "waiter"]


@in_and_out
def test_a_waiter_that_gives_up_holds_up_nobody_behind_it(scope):
    journal = Journal.ref("j")
    journal.write("first")
    with ExitStack() as stack:
        with uncommitted(lambda: journal.write("held")):
            [patient] = queue_up(stack, journal, [writing(journal, "patient")])
            with scope(), pytest.raises((ActorBusy, CallTimeout)):
                journal.write.using(timeout=0.05)("hasty")
            assert waiting(journal) == 1
        assert patient.result(PATIENCE) >= 3
    assert waiting(journal) == 0


@pytest.mark.databases("postgres")
def test_a_wait_neither_obeys_nor_changes_the_transactions_own_time_outs():
    journal = Journal.ref("j")
    journal.write("first")

    def call():
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET LOCAL lock_timeout = 1; SET LOCAL statement_timeout = 900")
            journal.write.using(timeout=PATIENCE)("late")
            cursor.execute(
                "SELECT current_setting('lock_timeout'), current_setting('statement_timeout')"
            )
            return cursor.fetchone()

    with ExitStack() as stack, uncommitted(lambda: journal.write("held")):
        _, late = queue_up(stack, journal, [writing(journal, "early"), call])
        time.sleep(1)
    assert late.result() == ("1ms", "900ms")


@in_and_out
def test_a_call_behind_a_workers_turn_is_run_by_its_caller(spawn, scope):
    journal, seen = Journal.ref("j"), []
    for _ in range(10):
        journal.write.enqueue("earlier", seconds=0.05)
    spawn.unsupervised_worker()
    eventually(lambda: journal.snapshot().entries)

    def note(sender, outcome, **details):
        seen.append((who.get(), outcome.result))

    token = who.set("caller")
    django_actors.signals.message_finished.connect(note)
    try:
        with scope():
            assert journal.write.using(timeout=PATIENCE)("own") == 11
    finally:
        django_actors.signals.message_finished.disconnect(note)
        who.reset(token)
    assert seen[-1] == ("caller", 11)


def test_a_call_does_not_wait_for_mail_that_came_after_it():
    actor = Scripted.ref("s")

    def again(self):
        self.entries.append("again")
        actor.run.enqueue(name)

    name = step(again)
    actor.run.enqueue(name)
    assert actor.write.using(timeout=PATIENCE)("own") == ["again", "own"]


def test_what_is_due_joins_a_locked_mailbox_and_runs_before_those_who_wait():
    journal = Journal.ref("j")
    journal.write("first")
    due = journal.write.using(run_after=0.01).enqueue("due")
    with ExitStack() as stack, uncommitted(lambda: journal.write("held")):
        queue_up(stack, journal, [writing(journal, "a"), writing(journal, "b")])
        eventually(lambda: wake_due(database()))
        assert due.outcome().status == "pending"
    entries = journal.snapshot().entries
    assert (entries[:3], sorted(entries[3:])) == (["first", "held", "due"], ["a", "b"])


def test_a_transaction_that_destroys_an_actor_can_call_it_again_past_its_waiters():
    journal = Journal.ref("j")
    journal.write("first")
    with ExitStack() as stack, transaction.atomic():
        journal.destroy()
        queue_up(stack, journal, [writing(journal, "waiter")])
        assert journal.write.using(timeout=0)("again") == 1
    assert journal.snapshot().entries == ["again", "waiter"]


def test_a_caller_that_has_run_earlier_mail_waits_at_most_once_more_for_each_other_caller():
    journal = Journal.ref("j")
    journal.write("first")
    journal.write.enqueue("mail")

    def keep_calling():
        for _ in range(10):
            journal.write.using(timeout=PATIENCE)("other", seconds=0.05)

    with ExitStack() as stack, transaction.atomic():
        Instance.objects.select_for_update().get()
        queue_up(stack, journal, [writing(journal, "helper"), keep_calling, keep_calling])
    assert journal.snapshot().entries.index("helper") <= len(["first", "mail", "other", "other"])


def test_a_worker_gets_its_turn_among_callers_who_roll_back(spawn):
    journal, done = Journal.ref("j"), threading.Event()
    journal.write("first")

    def keep_calling():
        while not done.is_set():
            with transaction.atomic():
                journal.write.using(timeout=PATIENCE)("undone", seconds=0.05)
                transaction.set_rollback(True)

    with ExitStack() as stack:
        with uncommitted(lambda: journal.write("held")):
            queue_up(stack, journal, [keep_calling] * 4)
        stack.callback(done.set)
        journal.write.enqueue("mail")
        spawn.unsupervised_worker()
        eventually(lambda: journal.snapshot().entries == ["first", "held", "mail"], PATIENCE)


def test_a_worker_that_has_stood_in_line_runs_the_whole_backlog(spawn):
    journal, done, seen = Journal.ref("j"), threading.Event(), set()
    journal.write("first")

    def keep_holding():
        while not done.is_set():
            with wait_lock.lock_actor(
                database().retrier(PATIENCE), journal.actor_address, LockIf.UNMARKED
            ):
                seen.add(len(journal.snapshot().entries))
                time.sleep(0.1)

    with ExitStack() as stack:
        with uncommitted(lambda: journal.write("held")):
            queue_up(stack, journal, [keep_holding] * 4)
        stack.callback(done.set)
        for _ in range(20):
            journal.write.enqueue("mail", seconds=0.03)
        spawn.unsupervised_worker()
        eventually(lambda: 22 in seen, PATIENCE)

    # Each turn is a batch of its own. A worker may slip in for one, or be slow to start another.
    assert len(seen) <= 6


def test_a_worker_that_has_stood_in_line_leaves_the_backlog_when_it_is_stopped(spawn):
    journal = Journal.ref("j")
    journal.write("first")

    def hold():
        with wait_lock.lock_actor(database().retrier(PATIENCE), journal.actor_address):
            pass

    with ExitStack() as stack, uncommitted(lambda: journal.write("held")):
        queue_up(stack, journal, [hold])
        for _ in range(20):
            journal.write.enqueue("mail", seconds=0.3)
        worker = spawn("actors_worker")
        eventually(lambda: waiting(journal) == 2, PATIENCE)
    eventually(lambda: "mail" in journal.snapshot().entries, PATIENCE)

    worker.terminate()

    assert worker.wait() == 0
    assert len(journal.snapshot().entries) < 10
    assert Instance.objects.get().started_by is None


def test_a_repeating_reminder_goes_on_while_callers_keep_its_actor_busy():
    actor, done = Scripted.ref("s"), threading.Event()
    actor.run(step(lambda self: self.remind(self.write, every=0.1)("ring")))
    slow = step(lambda self: time.sleep(0.05))

    def keep_calling():
        while not done.is_set():
            actor.run.using(timeout=PATIENCE)(slow)

    with ExitStack() as stack:
        with uncommitted(lambda: actor.write("held")):
            queue_up(stack, actor, [keep_calling] * 4)
        stack.callback(done.set)
        eventually(lambda: wake_due(database()) and len(actor.snapshot().entries) > 3, PATIENCE)


def test_a_wait_in_a_transaction_does_not_block_the_turn_that_it_waits_for():
    actor = Scripted.ref("s")
    actor.run(step(lambda self: self.remind(self.write, after=0.001)("ring")))
    due = actor.write.using(run_after=0.001).enqueue("due")

    def wait():
        with transaction.atomic():
            return due.wait(timeout=PATIENCE)

    with ExitStack() as stack, transaction.atomic():
        Instance.objects.select_for_update().get()
        [waited] = queue_up(stack, actor, [wait])
        assert len(Message.objects.filter(status="scheduled").select_for_update(nowait=True)) == 2
    assert waited.result() == ["ring", "due"]


class TestABacklogThatATransactionCannotFinish:
    LENGTH = 200

    @pytest.fixture
    def backlog(self, request):
        """An actor with 6 s of mail, and the list of its turns' starts."""
        actor, starts = Scripted.ref(request.node.name), []
        slow = step(lambda self: starts.append(threading.get_ident()) or time.sleep(0.03))
        with transaction.atomic():
            for _ in range(self.LENGTH):
                actor.run.enqueue(slow)
        return actor, starts

    def live_worker(self, actor_type="Scripted"):
        now = clock.now()
        Worker.objects.create(name="w", actor_types=[actor_type], started_at=now, heartbeat_at=now)

    def try_for(self, actor, seconds):
        with pytest.raises(ActorBusy), transaction.atomic():
            actor.write.using(timeout=seconds)("own")

    def test_is_tried_once_and_then_left_to_a_worker(self, backlog):
        actor, starts = backlog
        self.live_worker()
        self.try_for(actor, 3)
        assert len(starts) == 3
        with transaction.atomic():
            with pytest.raises(ActorBusy, match="worker"):
                actor.write.using(timeout=0.2)("own")
            with pytest.raises(ActorBusy), django_actors.atomic(actor, timeout=0.1):
                pass
            assert len(starts) == 3
            # This transaction is still open, and has locked nothing.
            with pytest.raises(RuntimeError, match="max_turns"):
                elsewhere(lambda: drain(max_turns=1))

    def test_is_judged_with_the_time_between_its_turns(self, backlog):
        actor, starts = backlog
        self.live_worker()
        with connection.execute_wrapper(lambda run, *sql: time.sleep(0.02) or run(*sql)):
            self.try_for(actor, 8)
        assert len(starts) < self.LENGTH / 2
        with transaction.atomic():
            assert EarlierMessages(
                database().retrier(15), actor.actor_address
            ).are_left_for_worker()

    def test_is_still_run_if_no_worker_serves_the_type(self, backlog):
        actor, starts = backlog
        self.live_worker("Journal")
        self.try_for(actor, 1)
        assert len(starts) > 3

    def test_is_still_run_if_the_only_worker_is_stopping(self, backlog):
        actor, starts = backlog
        self.live_worker()
        Worker.objects.update(stopping_at=clock.now())
        self.try_for(actor, 1)
        assert len(starts) > 3

    def test_is_run_by_a_caller_that_commits_as_it_goes(self, backlog):
        actor, starts = backlog
        self.live_worker()
        with pytest.raises(CallTimeout):
            actor.write.using(timeout=1)("own")
        assert Message.objects.filter(status="completed").count() == len(starts) > 3


class TestABacklogThatATransactionCanFinish:
    @pytest.fixture
    def journal(self, request):
        now = clock.now()
        Worker.objects.create(name="w", actor_types=["Journal"], started_at=now, heartbeat_at=now)
        return Journal.ref(request.node.name)

    def test_is_run_although_a_worker_is_live(self, journal):
        with transaction.atomic():
            for _ in range(6):
                journal.write.enqueue("earlier", seconds=0.03)
            assert journal.write.using(timeout=PATIENCE)("own") == 7

    def test_is_not_judged_by_one_slow_turn(self, journal):
        journal.write.enqueue("slow", seconds=0.4)
        sent = [journal.write.enqueue("quick") for _ in range(40)]
        with transaction.atomic():
            assert sent[-1].wait(timeout=10) == 41

    def test_is_not_left_to_a_worker_that_cannot_see_it(self, journal):
        slow, quick = journal.write.enqueue("slow", seconds=0.4), journal.write.enqueue("quick")
        slow.wait()
        quick.cancel()
        with transaction.atomic():
            for _ in range(40):
                journal.write.enqueue("unseen")
            assert journal.write.using(timeout=10)("own") == 42
