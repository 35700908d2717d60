"""Calls, enqueues, their async twins, their order and their cost."""

import asyncio
import contextvars
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.utils import timezone, translation

from django_actors import Actor, afind_by, atomic, operation
from django_actors.exceptions import CallInsideTurn, MailboxFull, MessageFailed, Rejected
from django_actors.models import Message
from django_actors.testing import drain
from tests.actors.connections import statements
from tests.actors.scripted import Scripted, raising, step
from tests.testapp.actors import Cart, Journal

pytestmark = pytest.mark.django_db(transaction=True)

tenant = contextvars.ContextVar("tenant", default="nobody")


class Narrow(Actor):
    max_mailbox_length = 2

    @operation
    def touch(self) -> None: ...


def test_a_call_runs_now_and_an_enqueue_later():
    cart = Cart.ref("c")
    assert (cart.exists(), cart.snapshot().items) == (False, {})
    assert cart.add("tea") == 1
    sent = cart.add.enqueue("tea")
    assert (cart.exists(), cart.snapshot().items) == (True, {"tea": 1})
    assert sent.outcome().status == "pending"
    assert sent.wait() == 2


def test_a_turn_sees_its_message():
    def describe(self):
        message = self.current_message
        return [str(message.request_id), message.idempotency_key, message.attempt]

    sent = Scripted.ref("s").run.using(idempotency_key="k").enqueue(step(describe))
    assert sent.wait(timeout=timedelta(seconds=5)) == [str(sent.request_id), "k", 1]


def test_using_leaves_the_handle_that_it_came_from_unchanged():
    add = Cart.ref("c").add
    keyed = add.using(idempotency_key="k").using(timeout=timedelta(seconds=5))
    assert [keyed("tea"), keyed("tea"), add("tea"), add("tea")] == [1, 1, 2, 3]


@pytest.mark.parametrize(
    "option", [{"timeout": -1}, {"timeout": float("nan")}, {"max_attempts": 0}], ids=str
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Cart.ref("c").add.using(**option)("tea")
    assert not Message.objects.exists()


def test_the_async_twins_do_what_their_siblings_do():
    async def scenario():
        cart = Cart.ref("c")
        assert not await cart.aexists()
        assert sorted(await asyncio.gather(*(cart.add.acall("tea") for _ in "abc"))) == [1, 2, 3]
        sent = await cart.add.using(idempotency_key="k").aenqueue("tea")
        assert (await sent.aoutcome()).status == "pending"
        assert await sent.await_(timeout=5) == await cart.count.acall() == 4
        assert (await cart.asnapshot()).items == {"tea": 4}
        assert await cart.afind_by(idempotency_key="k") == sent
        assert await afind_by(request_id=sent.request_id) == sent
        with pytest.raises(Rejected):
            await cart.add.acall("tea", 0)

    async_to_sync(scenario)()


def test_a_call_first_runs_all_earlier_messages_in_order():
    actor, entries = Scripted.ref("s"), [str(number) for number in range(300)]
    with transaction.atomic():
        for entry in entries[:-1]:
            actor.write.enqueue(entry)
    actor.write.enqueue(entries[-1])
    assert actor.write.using(timeout=30)("call") == [*entries, "call"]


def test_a_call_or_a_wait_runs_only_its_own_actor_and_nothing_later():
    other = Journal.ref("other").write.enqueue("x")
    first, second = (Journal.ref("j").write.enqueue(entry) for entry in "ab")
    assert first.wait() == 1
    assert second.outcome().status == "pending"
    assert Journal.ref("j").write("c") == 3
    assert other.outcome().status == "pending"


def test_each_earlier_message_has_a_fresh_context_and_the_call_has_the_callers():
    def observe(self):
        seen = [tenant.get(), translation.get_language(), timezone.get_current_timezone_name()]
        tenant.set("leaked")
        return seen

    def caller():
        tenant.set("caller")
        with translation.override("de"), timezone.override("Asia/Tokyo"):
            return actor.run(step(observe))

    actor = Scripted.ref("s")
    earlier = [actor.run.enqueue(step(observe)) for _ in "ab"]
    assert contextvars.copy_context().run(caller) == ["caller", "de", "Asia/Tokyo"]
    assert [sent.wait() for sent in earlier] == [["nobody", "en-us", "UTC"]] * 2


def test_an_earlier_message_that_exits_does_not_end_the_caller():
    actor = Scripted.ref("s")
    sent = actor.run.using(max_attempts=1).enqueue(raising(SystemExit(3)))
    assert actor.write("call") == ["call"]
    assert sent.outcome().status == "dead"


def test_actors_talk_by_enqueue_in_the_order_sent():
    def send(self):
        for entry in "ab":
            Journal.ref("j").write.enqueue(entry)
            Scripted.ref(self.actor_id).write.enqueue(entry)

    Scripted.ref("s").run(step(send))
    assert drain() == 4
    assert Journal.ref("j").read() == Scripted.ref("s").snapshot().entries == ["a", "b"]


BLOCKING = {
    "call": lambda self: Cart.ref("c").add("tea"),
    "itself": lambda self: Scripted.ref(self.actor_id).write("x"),
    "query": lambda self: Cart.ref("c").count(),
    "wait": lambda self: Cart.ref("c").add.enqueue("tea").wait(),
    "async": lambda self: async_to_sync(Cart.ref("c").add.acall)("tea"),
    "atomic": lambda self: atomic(Cart.ref("c")).__enter__(),
}


@pytest.mark.parametrize("name", BLOCKING)
def test_blocking_inside_a_turn_raises_call_inside_turn(name):
    with pytest.raises(MessageFailed) as failure:
        Scripted.ref("s").run(step(BLOCKING[name]))
    assert isinstance(failure.value.__cause__, CallInsideTurn)
    assert Message.objects.count() == 1


def test_a_turn_may_read_a_snapshot_and_its_on_commit_callback_may_call():
    def turn(self):
        transaction.on_commit(lambda: Cart.ref("c").add("tea"))
        return Cart.ref("c").snapshot().items

    assert Scripted.ref("s").run(step(turn)) == {}
    assert Cart.ref("c").count() == 1


def test_a_full_mailbox_refuses_more_until_it_has_room():
    narrow = Narrow.ref("n")
    first = narrow.touch.using(idempotency_key="k").enqueue()
    narrow.touch.enqueue()
    for send in narrow.touch.enqueue, narrow.touch:
        with pytest.raises(MailboxFull, match="max_mailbox_length"):
            send()
    assert Message.objects.count() == 2
    assert narrow.touch.using(idempotency_key="k").enqueue() == first
    assert Narrow.ref("other").touch.enqueue().outcome().status == "pending"
    first.wait()
    assert narrow.touch.enqueue().outcome().status == "pending"


@pytest.mark.parametrize(("key", "budget"), [(None, 5), ("k", 6)])
def test_a_call_on_an_idle_actor_keeps_to_its_statement_budget(key, budget):
    cart = Cart.ref("c")
    cart.add("tea")
    with statements() as seen:
        assert cart.add.using(idempotency_key=key)("tea") == 2
    assert 0 < len(seen) <= budget, seen


def test_a_keyless_enqueue_and_an_outcome_cost_one_statement_each():
    with statements() as enqueue:
        sent = Cart.ref("c").add.enqueue("tea")
    with statements() as outcome:
        sent.outcome()
    assert [sql.split()[0] for sql in enqueue + outcome] == ["INSERT", "SELECT"]
