"""Turns that share a transaction, or run in another's call, behave as if each ran alone."""

from contextvars import ContextVar
from datetime import timedelta
from zoneinfo import ZoneInfoNotFoundError

import pytest
from django.db import connection, transaction
from django.utils import timezone

from django_actors import Actor, operation
from django_actors.models import Message
from django_actors.signals import message_finished
from django_actors.testing import drain
from tests.actors.connections import statements
from tests.actors.scripted import Scripted, step
from tests.testapp.actors import Journal
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db(transaction=True)

tenant = ContextVar("tenant", default="nobody")


class Batched(Actor):
    max_mailbox_length = 5

    ticks: int = 0

    @operation
    def tick(self) -> None:
        self.ticks += 1

    @operation
    def tick_later(self, times: int = 1) -> None:
        for _ in range(times):
            Batched.ref(self.actor_id).tick.enqueue()

    @operation
    def tick_daily(self) -> None:
        self.remind(self.tick, cron="0 6 * * *", timezone="Europe/Berlin")()


@pytest.fixture(autouse=True)
def _batches_outlast_a_busy_machine(monkeypatch):
    monkeypatch.setattr("django_actors.mailbox.batch_size.MAX_SECONDS", 60)


def test_a_report_comes_before_what_a_later_turn_sends():
    sender, journal = Scripted.ref("s"), Journal.ref("j")
    sender.write.using(reply_to=journal.heard).enqueue("first")
    sender.run.enqueue(step(lambda actor: journal.write.enqueue("second") and None))
    drain()
    assert journal.snapshot().entries == ["message completed", "second"]


def test_messages_that_have_just_ended_take_no_room_in_the_mailbox():
    sent = [Batched.ref("b").tick_later.enqueue() for _ in range(4)]
    drain()
    assert [(r.outcome().status, r.outcome().attempts) for r in sent] == [("completed", 1)] * 4
    assert Batched.ref("b").snapshot().ticks == 4


def test_a_turn_late_in_a_batch_still_cannot_overfill_the_mailbox():
    Batched.ref("b").tick.enqueue()
    flood = Batched.ref("b").tick_later.enqueue(6)
    drain()
    assert flood.outcome().error.name == "MailboxFull"


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_turn_whose_commit_always_loses_the_connection_ends_dead_alone(monkeypatch):
    monkeypatch.setattr("django_actors.mailbox.outcomes.FREE_CONFLICTS", 2)

    def sever(actor):
        # Behind Django's back, so that the turn succeeds and only saving it fails.
        connection.connection.close()

    actor = Scripted.ref("s")
    actor.write.enqueue("before")
    severing = actor.run.using(max_attempts=1).enqueue(step(sever))
    assert actor.write.using(timeout=20)("after") == ["before", "after"]
    assert severing.outcome().status == "dead"


def test_a_reminder_in_a_zone_that_this_host_lacks_is_left_for_another(monkeypatch):
    def lacking(name):
        raise ZoneInfoNotFoundError(name)

    Batched.ref("b").tick_daily()
    later = timezone.now() + timedelta(days=2)
    monkeypatch.setattr(timezone, "now", lambda: later)
    with monkeypatch.context() as host:
        host.setattr("django_actors.timing.schedules.ZoneInfo", lacking)
        assert drain() == 0
    left = Message.objects.get(operation="tick")
    assert (left.status, left.attempts) == ("pending", 0)
    assert drain() == 1
    assert Batched.ref("b").snapshot().ticks == 1


def call_as(name, function, *arguments):
    token = tenant.set(name)
    try:
        function(*arguments)
    finally:
        tenant.reset(token)


def test_the_on_commit_of_anothers_message_does_not_see_the_helping_callers_context():
    seen = []
    turn = step(lambda actor: transaction.on_commit(lambda: seen.append(tenant.get())))
    Scripted.ref("s").run.enqueue(turn)
    call_as("caller", Scripted.ref("s").run, turn)
    assert seen == ["nobody", "caller"]


def test_the_signal_of_anothers_message_does_not_see_the_helping_callers_context():
    seen = {}

    def receiver(request_id, **kwargs):
        seen[request_id] = tenant.get()

    earlier = Scripted.ref("s").write.enqueue("earlier")
    message_finished.connect(receiver)
    try:
        call_as("caller", Scripted.ref("s").write, "own")
    finally:
        message_finished.disconnect(receiver)
    assert seen[earlier.request_id] == "nobody"


def test_a_query_may_read_through_another_alias_but_not_write(spawn):
    child = spawn.python("""
        from django.db import connections
        from django_actors.exceptions import QueryMutatedState
        from tests.actors.scripted import Scripted, step
        from tests.testapp.models import Note

        connections.settings["other"] = dict(connections.settings["default"])
        notes, look = Note.objects.using("other"), Scripted.ref("s").look
        print("read", look(step(lambda actor: notes.count())))
        try:
            look(step(lambda actor: notes.create(text="sly").text))
        except QueryMutatedState:
            print("refused")
    """)
    assert child.wait() == 0
    assert {"read 0", "refused"} <= set(child.output.splitlines())
    assert not Note.objects.exists()


def test_reading_long_arguments_is_not_the_turns_use_of_the_connection():
    Journal.ref("j").write.enqueue("x" * 20_000)
    with statements() as seen:
        assert drain() == 1
    assert not [sql for sql in seen if "SAVEPOINT" in sql]
