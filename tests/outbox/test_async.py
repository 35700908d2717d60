"""Channels whose function is an `async def`."""

import asyncio

import pytest
from django.utils import translation

import django_actors
from django_actors import outbox, testing
from django_actors.exceptions import InvalidPayload
from django_actors.models import Delivery
from tests.outbox.queues import stored
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db


def test_drain_runs_one_with_the_tests_transaction_and_its_carriers(declare, actors_settings):
    actors_settings(CARRY=["django_actors.carriers.language"])

    async def send(delivery):
        await asyncio.sleep(0)
        return [await Note.objects.acount(), translation.get_language()]

    Note.objects.create(text="uncommitted")
    with translation.override("de"):
        delivery = declare(send).enqueue()
    testing.drain(raise_errors=True)
    assert stored(delivery).result == [1, "de"]


def test_drain_cancels_one_at_its_timeout(declare):
    async def send(delivery):
        await asyncio.sleep(3600)

    delivery = declare(send, timeout=0.05).enqueue()
    testing.drain()
    assert stored(delivery).error == "TimeLimitExceeded: The send did not end within 0.05 s."


def test_a_fake_stands_in_for_one_and_may_be_async_itself():
    async def answer(delivery):
        return "faked"

    delivery = outbox.enqueue("outbox.async")
    with testing.fake_channel("outbox.async", answer):
        testing.drain(raise_errors=True)
    assert stored(delivery).result == "faked"


def test_only_an_async_channel_may_have_thousands_at_once(declare):
    async def send(delivery):
        pass

    with pytest.raises(InvalidPayload, match="concurrency is 257, expected 1 to 256"):
        declare(concurrency=257)
    with pytest.raises(InvalidPayload, match="concurrency"):
        declare(send, concurrency=10_001)
    assert declare(send, concurrency=10_000).concurrency == 10_000


def test_hundreds_wait_together_on_a_few_threads_and_may_use_the_orm(supervised_worker):
    with django_actors.bulk():
        for _ in range(400):
            outbox.enqueue("outbox.async", payload={"together": 400})
    note = outbox.enqueue("outbox.async", payload={"note": "from the loop"})
    child = supervised_worker("--burst")
    assert child.wait() == 0, child.report()
    assert stored(note).result == Note.objects.get().text
    threads = [row.result for row in Delivery.objects.exclude(pk=note.pk)]
    assert len(threads) == 400
    assert max(threads) < 20


def test_a_worker_cancels_one_at_its_timeout_and_another_when_asked(worker, tmp_path, eventually):
    slow, asked = tmp_path / "slow", tmp_path / "asked"
    timed_out = outbox.enqueue("outbox.async-impatient", payload={"started": str(slow)})
    interrupted = outbox.enqueue("outbox.async", payload={"started": str(asked)})
    child = worker()
    eventually(lambda: stored(timed_out).attempts and asked.exists())
    assert "did not end within 0.3 s" in stored(timed_out).error
    assert (slow.read_text(), asked.read_text()) == ("wound up", "")
    assert outbox.cancel(interrupted.delivery_id, interrupt=True)
    assert outbox.wait(interrupted.delivery_id, 15).status == "dead"
    assert asked.read_text() == "wound up"
    child.terminate()
    assert child.wait() == 0, child.report()


@pytest.mark.databases("sqlite")
def test_a_sync_call_that_hangs_has_the_worker_process_replaced(supervised_worker, eventually):
    hung = outbox.enqueue("outbox.async-impatient", payload={"block": 3600})
    child = supervised_worker(TURN_TIMEOUT=1)
    assert "is stuck in a send" in child.wait_for_replacement()
    # The send then runs in a child process, which can be killed.
    eventually(lambda: stored(hung).attempts, 30)
    assert "TimeLimitExceeded" in stored(hung).error
    assert len(child.worker_failures) == 1


@pytest.mark.databases("sqlite")
def test_a_sync_call_that_hangs_does_not_keep_a_stopping_worker(supervised_worker, eventually):
    hung = outbox.enqueue("outbox.async-impatient", payload={"block": 3600})
    child = supervised_worker(TURN_TIMEOUT=600)
    eventually(lambda: stored(hung).timed_out_at)
    child.terminate()
    assert child.wait() == 0
    [failure] = child.worker_failures
    assert "is stuck in a send" in failure
    assert (stored(hung).status, stored(hung).attempts) == ("pending", 0)
