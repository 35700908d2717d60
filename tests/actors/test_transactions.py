"""Calls as part of the caller's transaction."""

import pytest
from django.core.handlers.base import BaseHandler
from django.db import IntegrityError, connection, transaction
from django.test import TestCase

import django_actors
from django_actors.exceptions import ActorBusy, CallTimeout, MessageFailed, Rejected
from django_actors.models import Message
from django_actors.testing import drain
from tests.actors.connections import PATIENCE, elsewhere, uncommitted
from tests.actors.scripted import Scripted, step
from tests.testapp.actors import Cart, Journal
from tests.testapp.models import Note


class UnderTestCase(TestCase):
    def test_calls_enqueues_and_failures_work(self):
        journal = Journal.ref("j")
        journal.write.enqueue("a")
        with pytest.raises(MessageFailed):
            journal.fail("lost")
        assert journal.write.enqueue("b").wait() == 2
        journal.write.enqueue("c")
        assert drain() == 1
        assert (journal.read(), Note.objects.count()) == (["a", "b", "c"], 0)

    def test_a_turns_on_commit_callbacks_can_be_captured(self):
        called = []
        with self.captureOnCommitCallbacks(execute=True):
            Scripted.ref("s").run(step(lambda _: transaction.on_commit(lambda: called.append(1))))
            assert called == []
        assert called == [1]


@pytest.mark.usefixtures("transactional_db")
class TestInsideAtomic:
    @pytest.mark.parametrize("commit", [True, False])
    def test_calls_and_enqueues_share_the_callers_fate(self, commit):
        journal, called = Journal.ref("j"), []
        with transaction.atomic():
            journal.write.enqueue("a")
            assert journal.write("b") == 2
            Scripted.ref("s").run(step(lambda _: transaction.on_commit(lambda: called.append(1))))
            assert called == []
            transaction.set_rollback(not commit)
        assert (journal.read(), called) == ((["a", "b"], [1]) if commit else ([], []))
        assert Message.objects.count() == 3 * commit

    def test_a_view_under_atomic_requests_takes_its_call_back_when_it_fails(self, monkeypatch):
        def view(divisor):
            return Cart.ref("c").add("tea") / divisor

        monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
        view = BaseHandler().make_view_atomic(view)
        with pytest.raises(ZeroDivisionError):
            view(0)
        assert view(1) == Cart.ref("c").count() == 1

    def test_nobody_else_finds_the_message_before_the_commit(self):
        cart = Cart.ref("c")
        with uncommitted(lambda: cart.add.using(idempotency_key="k")("tea")):
            assert cart.find_by(idempotency_key="k") is None
        assert cart.find_by(idempotency_key="k").wait() == 1

    def test_a_failed_turn_leaves_the_transaction_usable(self):
        duplicate = step(lambda self: Note.objects.create(text="before").pk)
        called = []
        with transaction.atomic():
            Note.objects.create(text="before")
            transaction.on_commit(lambda: called.append("caller's"))
            with pytest.raises(MessageFailed, match="IntegrityError"):
                Scripted.ref("s").run(duplicate)
            with pytest.raises(MessageFailed):
                Scripted.ref("s").look(step(lambda self: connection.cursor().execute("SELECT no")))
            with pytest.raises(Rejected):
                Cart.ref("c").add("tea", 0)
            Note.objects.create(text="after")
        assert (Note.objects.count(), called) == (2, ["caller's"])
        assert sorted(Message.objects.values_list("status", flat=True)) == ["dead", "rejected"]

    def test_attempts_at_earlier_messages_roll_back_with_the_caller(self):
        journal = Journal.ref("j")
        sent = journal.give_up.enqueue()
        with transaction.atomic():
            journal.write("a")
            assert sent.outcome().status == "dead"
            transaction.set_rollback(True)
        assert (sent.outcome().status, sent.outcome().attempts) == ("pending", 0)

    @pytest.mark.parametrize("exists", [False, True], ids=["new", "existing"])
    def test_a_locked_actor_raises_actor_busy_and_leaves_the_transaction_usable(self, exists):
        cart = Cart.ref("c")
        if exists:
            cart.add("jam")
        with uncommitted(lambda: cart.add("tea")), transaction.atomic():
            with pytest.raises(ActorBusy):
                cart.add.using(timeout=0.05)("late")
            assert Note.objects.count() == 0
        assert Message.objects.count() == cart.count() == 1 + exists

    def test_a_blocked_mailbox_raises_actor_busy_and_stores_nothing(self, actors_settings):
        actors_settings(RETRY_BACKOFF=60)
        journal = Journal.ref("j")
        journal.fail.enqueue("a")
        with transaction.atomic(), pytest.raises(ActorBusy):
            journal.write.using(timeout=0.05)("b")
        assert Message.objects.count() == 1

    def test_a_call_that_times_out_between_its_attempts_stores_nothing(self, actors_settings):
        actors_settings(RETRY_BACKOFF=60)
        with transaction.atomic(), pytest.raises(ActorBusy):
            Journal.ref("j").fail.using(timeout=0.05, max_attempts=3)("a")
        assert not Message.objects.exists()

    @pytest.mark.databases("postgres", "sqlite")
    def test_a_deferred_constraint_reaches_the_caller_at_its_commit(self):
        orphan = step(lambda self: Note.objects.create(text="orphan", parent_id=404).text)
        results = []
        with pytest.raises(IntegrityError), transaction.atomic():
            results.append(Scripted.ref("s").run(orphan))
        assert results == ["orphan"]
        assert not Message.objects.exists()


@pytest.mark.usefixtures("transactional_db")
class TestActorsAtomic:
    def test_opposite_transfers_do_not_deadlock(self, race):
        def transfers(source, target):
            def run():
                for _ in range(10):
                    with django_actors.atomic(source, target, timeout=PATIENCE):
                        source.add("out")
                        target.add("in")

            return run

        a, b = Cart.ref("a"), Cart.ref("b")
        assert race(transfers(a, b), transfers(b, a)) == [None, None]
        assert a.snapshot().items == b.snapshot().items == {"out": 10, "in": 10}

    def test_a_rejection_takes_back_the_other_half(self):
        a, b = Cart.ref("a"), Cart.ref("b")

        @django_actors.atomic(a, b, a)
        def transfer(quantity):
            a.add("out")
            b.add("in", quantity)

        with pytest.raises(Rejected):
            transfer(0)
        assert not a.exists()
        transfer(1)
        assert a.count() == b.count() == 1

    @pytest.mark.databases("postgres", "mariadb", "mysql")
    @pytest.mark.parametrize("exists", [False, True], ids=["new", "existing"])
    def test_the_actors_are_locked_from_the_start_and_no_others(self, exists):
        a, b, other = Cart.ref("a"), Cart.ref("b"), Cart.ref("c")
        for cart in [a, b, other] * exists:
            cart.add("jam")
        with django_actors.atomic(a, b):
            with pytest.raises(CallTimeout):
                elsewhere(lambda: b.add.using(timeout=0.05)("tea"))
            assert elsewhere(lambda: other.add("tea")) == 1

    def test_an_actor_that_cannot_be_had_raises_actor_busy(self):
        a, b = Cart.ref("a"), Cart.ref("b")
        with (
            uncommitted(lambda: b.add("tea")),
            pytest.raises(ActorBusy),
            django_actors.atomic(a, b, timeout=0.05),
        ):
            pytest.fail("The block ran without its locks.")
        assert a.add("tea") == 1

    def test_locking_an_actor_does_not_make_it_exist(self):
        with django_actors.atomic(Cart.ref("a")):
            pass
        assert not Cart.ref("a").exists()

    def test_only_references_can_be_locked(self):
        with pytest.raises(TypeError, match="references"), django_actors.atomic(Cart):
            pass
