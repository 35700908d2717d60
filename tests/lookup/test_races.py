"""Keys and lookups while other threads send."""

import threading
from contextlib import suppress

import pytest
from django.db import connection, transaction

from django_actors import Actor, operation
from django_actors.exceptions import IdempotencyConflict, MessagePruned
from django_actors.models import Message
from django_actors.testing import drain
from tests.lookup.till import finish, prune, remembered_keys, starts

pytestmark = pytest.mark.django_db(transaction=True)

entered, released = threading.Event(), threading.Event()


class Turnstile(Actor):
    actor_type = "lookup.Turnstile"

    passes: int = 0

    @operation
    def enter(self) -> int:
        entered.set()
        assert released.wait(20)
        self.passes += 1
        return self.passes


@pytest.fixture
def turnstile():
    entered.clear()
    released.clear()
    yield Turnstile.ref("t")
    released.set()


def before_statement(number, action):
    """Lets another thread act just ahead of one of this thread's statements."""
    seen = 0

    def wrapper(execute, *arguments):
        nonlocal seen
        seen += 1
        if seen == number:
            action()
        return execute(*arguments)

    return connection.execute_wrapper(wrapper)


@pytest.mark.parametrize("hows", ["cccc", "eeee", "cece"])
def test_threads_racing_one_key_commit_it_once_and_it_never_looks_pruned(till, race, hows):
    keys = [f"k{number}" for number in range(8)]
    together = threading.Barrier(len(hows) + 1, timeout=20)

    def sender(how):
        for key in keys:
            together.wait()
            pay = till.pay.using(idempotency_key=key, timeout=20)
            yield pay() if how == "c" else pay.enqueue().wait(20)

    def poller():
        for key in keys:
            together.wait()
            while (found := till.find_by(idempotency_key=key)) is None:
                pass
            yield found.wait(20)

    threads = [*map(sender, hows), poller()]
    results = race(*[lambda thread=thread: list(thread) for thread in threads])
    assert results == [list(range(1, 9))] * len(threads)
    assert till.snapshot().payments == Message.objects.count() == 8
    assert remembered_keys(till) == keys


@pytest.mark.parametrize("how", ["call", "enqueue"])
def test_of_threads_racing_one_key_with_different_arguments_one_wins(till, race, how):
    pay = till.pay.using(idempotency_key="k", timeout=20)
    send = pay if how == "call" else pay.enqueue
    results = race(*[lambda owner=owner: send(owner) for owner in "abcd"])
    drain()
    [winner] = [o for o, r in zip("abcd", results, strict=True) if not isinstance(r, Exception)]
    assert sum(isinstance(result, IdempotencyConflict) for result in results) == 3
    assert Message.objects.get().arguments["owner"] == winner
    assert till.snapshot().payments == 1


@pytest.mark.parametrize("number", [1, 2])
def test_a_call_that_commits_in_the_middle_of_a_lookup_does_not_look_pruned(till, race, number):
    finish(till, "earlier")
    with before_statement(number, lambda: race(lambda: finish(till, "k"))):
        found = till.find_by(idempotency_key="k")
        till.exists()
    assert till.find_by(idempotency_key="k").outcome().result == 2
    assert found is None or found.outcome().result == 2


@pytest.mark.parametrize("number", [1, 2])
def test_a_key_pruned_in_the_middle_of_a_lookup_does_not_look_unused(till, race, number):
    finish(till, "k")
    with before_statement(number, lambda: race(prune)), pytest.raises(MessagePruned):
        till.find_by(idempotency_key="k")


@pytest.mark.databases("postgres", "mariadb", "mysql")
@pytest.mark.parametrize("remembered", [0, 64])
def test_an_enqueue_whose_key_is_run_and_pruned_meanwhile_runs_nothing(
    till, race, actors_settings, remembered
):
    actors_settings(RETAINED_IDEMPOTENCY_KEYS=remembered)

    def overtake():
        finish(till, "k")
        prune()

    def before_insert(execute, sql, *arguments):
        if "INSERT INTO" in sql and len(starts) == 1:
            assert race(overtake) == [None]
        return execute(sql, *arguments)

    finish(till, "earlier")
    with connection.execute_wrapper(before_insert), suppress(MessagePruned):
        till.pay.using(idempotency_key="k").enqueue()
    drain()
    assert till.snapshot().payments == 2


def test_a_running_call_is_invisible_and_sending_its_key_again_is_safe(turnstile, race):
    enter = turnstile.enter.using(idempotency_key="k", timeout=20)

    def look_and_resend():
        assert entered.wait(20)
        found = turnstile.find_by(idempotency_key="k")
        with before_statement(2, released.set):
            return found, enter()

    assert race(enter, look_and_resend) == [1, (None, 1)]
    assert turnstile.snapshot().passes == 1


def test_a_found_reference_waits_for_another_threads_turn_and_sees_its_commit(turnstile, race):
    turnstile.enter.using(idempotency_key="k").enqueue()

    def find_and_wait():
        assert entered.wait(20)
        found = turnstile.find_by(idempotency_key="k")
        before = found.outcome().status
        with before_statement(3, released.set):
            return before, found.wait(20), turnstile.snapshot().passes

    assert race(drain, find_and_wait)[1] == ("pending", 1, 1)


def test_nobody_else_finds_a_call_before_its_callers_transaction_commits(till, race):
    def look():
        return till.find_by(idempotency_key="k")

    with transaction.atomic():
        finish(till, "k")
        assert race(look) == [None]
    assert race(look)[0].outcome().result == 1
