"""Rejections, exceptions, retries and failures at commit."""

import contextlib
import enum
from datetime import timedelta

import pytest
import time_machine
from django.db import IntegrityError, close_old_connections, connection, connections, transaction
from django.utils import timezone

from django_actors import Actor, operation, outbox
from django_actors.exceptions import CallTimeout, MessageFailed, NonRetryableError, Rejected
from django_actors.models import Delivery, Message
from django_actors.testing import drain
from tests.actors.scripted import Scripted, raising, step
from tests.testapp.actors import Cart, Journal
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db(transaction=True)


class Impatient(Actor):
    max_attempts = 2

    @operation
    def fail(self) -> None:
        raise ValueError("no")


@pytest.fixture
def clock():
    with time_machine.travel(timezone.now(), tick=False) as traveller:
        yield traveller


def notes():
    return sorted(Note.objects.values_list("text", flat=True))


def progress(sent):
    outcome = sent.outcome()
    return outcome.status, outcome.attempts


def busy_turn(text, committed, *, error=None, parent_id=None):
    """A step that does one of everything that a turn can commit."""

    def turn(self):
        self.entries.append(text)
        transaction.on_commit(lambda: committed.append(text))
        Journal.ref("other").write.enqueue(text)
        outbox.enqueue("echo", payload={"text": text})
        Note.objects.create(text=text, parent_id=parent_id)
        if error:
            raise error

    return step(turn)


def assert_only_these_committed(texts, committed):
    assert Scripted.ref("s").snapshot().entries == committed == notes() == texts
    assert Journal.ref("other").read() == texts
    assert [row.payload["text"] for row in Delivery.objects.order_by("pk")] == texts


ENDINGS = {
    "rejected": ({"error": Rejected("no", "No.")}, Rejected, "rejected"),
    "raised": ({"error": ValueError("no")}, MessageFailed, "dead"),
    "at-commit": ({"parent_id": 404}, MessageFailed, "dead"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_call_that_does_not_complete_leaves_only_its_outcome(ending):
    how, error, status = ENDINGS[ending]
    actor, committed = Scripted.ref("s"), []
    actor.run(busy_turn("a", committed))
    with pytest.raises(error):
        actor.run.using(idempotency_key="k")(busy_turn("b", committed, **how))
    assert progress(actor.find_by(idempotency_key="k")) == (status, 1)
    assert_only_these_committed(["a"], committed)


@pytest.mark.parametrize("runner", ["drain", "call", "wait"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_turn_that_fails_in_the_middle_of_a_batch_takes_no_other_with_it(ending, runner):
    how, _, status = ENDINGS[ending]
    actor, committed = Scripted.ref("s"), []
    run = actor.run.using(max_attempts=1)
    sent = [run.enqueue(busy_turn(t, committed, **(how if t == "c" else {}))) for t in "abcde"]
    {"drain": drain, "call": lambda: actor.run(step(repr)), "wait": sent[-1].wait}[runner]()
    fine = [("completed", 1)] * 2
    assert [progress(message) for message in sent] == [*fine, (status, 1), *fine]
    assert_only_these_committed(["a", "b", "d", "e"], committed)


def test_a_failure_at_commit_is_raised_from_the_databases_error():
    with pytest.raises(MessageFailed) as failure:
        Scripted.ref("s").run(busy_turn("a", [], parent_id=404))
    assert isinstance(failure.value.__cause__, IntegrityError)


def test_an_enqueued_failure_at_commit_is_retried(clock):
    sent = Scripted.ref("s").run.enqueue(busy_turn("child", [], parent_id=404))
    drain()
    assert progress(sent) == ("pending", 1)
    Note.objects.create(pk=404, text="parent")
    clock.shift(timedelta(hours=1))
    drain()
    assert progress(sent) == ("completed", 2)


def test_a_rejection_reaches_caller_waiter_and_resender_with_its_three_attributes():
    add = Cart.ref("c").add
    keyed = add.using(idempotency_key="k", max_attempts=3)
    for send in keyed, keyed, lambda *arguments: add.enqueue(*arguments).wait():
        with pytest.raises(Rejected) as caught:
            send("tea", 0)
        got = caught.value.code, caught.value.message, caught.value.details
        assert got == ("bad_quantity", "Quantity must be positive.", {"got": 0})
    assert list(Message.objects.values_list("status", "attempts")) == [("rejected", 1)] * 2


def test_a_rejection_code_from_a_text_enum_still_equals_its_member():
    code = enum.Enum("Code", {"SOLD_OUT": "sold_out"}, type=str).SOLD_OUT
    with pytest.raises(Rejected) as caught:
        Scripted.ref("s").run(raising(Rejected(code, "No seats.")))
    assert caught.value.code == code


def test_a_rejection_that_cannot_be_stored_is_dead_and_says_why():
    with pytest.raises(MessageFailed, match="details"):
        Scripted.ref("s").run(raising(Rejected("no", "No.", details={"x": object()})))


def test_a_call_gets_one_attempt_and_raises_from_the_original():
    original = KeyError("tea")
    with pytest.raises(MessageFailed) as failure:
        Scripted.ref("s").run(raising(original))
    assert failure.value.__cause__ is original
    assert (failure.value.error.name, failure.value.error.message) == ("KeyError", "'tea'")
    assert progress(failure.value.reference) == ("dead", 1)


def test_a_call_gets_more_attempts_when_told_to(actors_settings):
    actors_settings(RETRY_BACKOFF=0.001)
    fail = Journal.ref("j").fail.using(max_attempts=3)
    assert fail("a", times=2) == 1
    with pytest.raises(MessageFailed) as failure:
        fail("b", times=3)
    assert (progress(failure.value.reference), notes()) == (("dead", 3), ["a"])


def test_a_failing_message_holds_back_later_ones_until_its_fifth_attempt(clock):
    journal = Journal.ref("j")
    failing, later = journal.fail.enqueue("a"), journal.write.enqueue("b")
    for attempt in 1, 2, 3, 4:
        assert (drain(), drain()) == (1, 0)
        assert (progress(failing), progress(later)) == (("pending", attempt), ("pending", 0))
        clock.shift(timedelta(hours=1))
    drain()
    assert (progress(failing), progress(later)) == (("dead", 5), ("completed", 1))
    assert (journal.read(), notes()) == (["b"], [])


def test_a_retry_that_succeeds_commits_once_in_its_place_and_shows_no_error(clock):
    journal = Journal.ref("j")
    sent = journal.fail.enqueue("a", times=1)
    journal.write.enqueue("b")
    drain()
    clock.shift(timedelta(hours=1))
    assert (journal.read(), notes()) == (["a", "b"], ["a"])
    assert (progress(sent), sent.outcome().error) == (("completed", 2), None)


def test_backoff_grows_to_a_cap_and_is_jittered(clock, actors_settings):
    actors_settings(RETRY_BACKOFF=1, MAX_RETRY_BACKOFF=20)
    Journal.ref("j").fail.using(max_attempts=20).enqueue("a")
    waits = []
    for _ in range(10):
        drain()
        waits.append((Message.objects.get().due_at - timezone.now()).total_seconds())
        clock.shift(waits[-1] + 0.001)
    assert 0 < waits[0] < waits[2] < waits[4]
    assert all(10 <= wait <= 20 for wait in waits[5:])
    assert len({round(wait, 3) for wait in waits[5:]}) > 1


@pytest.mark.parametrize(("option", "attempts"), [(None, 2), (3, 3)])
def test_max_attempts_comes_from_the_send_or_else_the_class(clock, option, attempts):
    sent = Impatient.ref("i").fail.using(max_attempts=option).enqueue()
    while drain():
        clock.shift(timedelta(hours=1))
    assert progress(sent) == ("dead", attempts)


def test_a_non_retryable_error_is_dead_at_once():
    sent = Scripted.ref("s").run.enqueue(raising(NonRetryableError("never")))
    assert Scripted.ref("s").write("later") == ["later"]
    assert progress(sent) == ("dead", 1)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [ValueError("a\0\ud800"), ValueError("x" * 3_000_000), Unprintable()],
    ids=["unstorable", "huge", "unprintable"],
)
def test_any_exception_is_stored_clean_and_bounded(error, caplog):
    caplog.set_level("CRITICAL", "django_actors")
    sent = Scripted.ref("s").run.enqueue(raising(error))
    drain()
    stored = sent.outcome().error
    assert (progress(sent), stored.name) == (("pending", 1), type(error).__name__)
    assert "\0" not in stored.message
    assert len(stored.message.encode()) < 100_000


@pytest.mark.parametrize("error", [Rejected("no", "No."), ValueError("no")], ids=repr)
def test_a_failed_turn_that_ran_no_sql_still_drops_its_on_commit_callbacks(error):
    called = []

    def turn(self):
        transaction.on_commit(lambda: called.append("failed"))
        raise error

    actor = Scripted.ref("s")
    actor.run.enqueue(step(lambda self: transaction.on_commit(lambda: called.append("fine"))))
    actor.run.enqueue(step(turn))
    drain()
    assert called == ["fine"]


def test_an_on_commit_callback_that_raises_is_logged_and_harms_nothing(caplog):
    called = []

    def turn(self):
        transaction.on_commit(lambda: 1 / 0)
        transaction.on_commit(lambda: called.append(Message.objects.get().status))
        return "done"

    assert Scripted.ref("s").run(step(turn)) == "done"
    assert called == ["completed"]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


def test_a_turn_that_swallows_a_database_error_fails_alone():
    def swallow(self):
        Note.objects.create(text="lost")
        with contextlib.suppress(IntegrityError):
            Note.objects.create(text="lost")

    actor, committed = Scripted.ref("s"), []
    actor.run.enqueue(busy_turn("a", committed))
    sent = actor.run.using(max_attempts=1).enqueue(step(swallow))
    actor.run(busy_turn("b", committed))
    assert progress(sent) == ("dead", 1)
    assert_only_these_committed(["a", "b"], committed)


def test_a_turn_may_catch_a_database_error_around_its_own_atomic_block():
    def careful(self):
        with contextlib.suppress(IntegrityError), transaction.atomic():
            Note.objects.create(text="taken")
        Note.objects.create(text="free")

    Note.objects.create(text="taken")
    Scripted.ref("s").run(step(careful))
    assert notes() == ["free", "taken"]


def test_a_rejection_undoes_an_atomic_block_that_was_the_turns_first_sql():
    def turn(self):
        with transaction.atomic():
            Note.objects.create(text="lost")
        raise Rejected("no", "No.")

    with pytest.raises(Rejected):
        Scripted.ref("s").run(step(turn))
    assert notes() == []


def test_a_database_error_may_be_turned_into_a_rejection():
    def turn(self):
        try:
            Note.objects.create(text="taken")
        except IntegrityError:
            raise Rejected("taken", "That is taken.") from None

    Note.objects.create(text="taken")
    with pytest.raises(Rejected):
        Scripted.ref("s").run(step(turn))
    assert Message.objects.get().status == "rejected"


@pytest.mark.databases("postgres")
def test_copy_commits_with_its_turn_and_not_with_a_rejected_one():
    def load(self):
        with connection.cursor() as cursor, cursor.copy("COPY testapp_note (text) FROM STDIN") as c:
            c.write_row([self.actor_id])
        if self.actor_id == "rejected":
            raise Rejected("no", "No.")

    Scripted.ref("completed").run(step(load))
    with pytest.raises(Rejected):
        Scripted.ref("rejected").run(step(load))
    assert notes() == ["completed"]


@pytest.mark.parametrize("close", [close_old_connections, connections.close_all])
def test_a_turn_that_closes_its_connection_every_time_ends_dead(actors_settings, close):
    # Code shared with a task queue often starts with one of these calls.
    actors_settings(CALL_TIMEOUT=1)
    actor = Scripted.ref("s")
    sent = actor.run.using(max_attempts=1).enqueue(step(lambda self: close()))
    with time_machine.travel(timezone.now()) as clock:
        while drain():
            clock.shift(timedelta(hours=1))
    assert sent.outcome().status == "dead"
    assert actor.write("later") == ["later"]


@pytest.mark.parametrize(
    "newer",
    [
        {"actor_type": "OnlyInNewerCode"},
        {"operation": "only_in_newer_code"},
        {"arguments": {"entry": "a", "only_in_newer_code": 1}},
    ],
    ids=lambda newer: next(iter(newer)),
)
def test_a_message_that_this_process_lacks_the_code_for_is_left_unspent(newer):
    sent = Scripted.ref("s").write.enqueue("a")
    row = Message.objects.filter(request_id=sent.request_id)
    known = row.values(*newer).get()
    row.update(**newer)
    assert drain() == 0
    if "actor_type" not in newer:
        with pytest.raises(CallTimeout):
            Scripted.ref("s").write.using(timeout=0.05)("b")
    assert row.values_list("status", "attempts").get() == ("pending", 0)
    row.update(**known)
    assert sent.wait() == ["a"]
