"""Sending, by real workers."""

import signal

import pytest

from django_actors import outbox
from django_actors.models import Delivery
from tests.outbox.actors import Listener
from tests.outbox.queues import QueueDriver, stored

singles, digests = QueueDriver("claim"), QueueDriver("claim_digest")


class Gates:
    """Deliveries whose send lasts until the test opens their gate."""

    def __init__(self, folder):
        self.folder = folder

    def enqueue(self, queue, gate="gate", channel="outbox.gated", **options):
        return queue.enqueue(channel, payload={"folder": str(self.folder), "gate": gate}, **options)

    def open(self):
        (self.folder / "gate").touch()

    def starts(self, *deliveries):
        return [len(list(self.folder.glob(f"start.{d.delivery_id}.*"))) for d in deliveries]


@pytest.fixture
def gates(tmp_path):
    return Gates(tmp_path)


def states(*deliveries):
    return [(row.status, row.attempts) for row in map(stored, deliveries)]


def sent_once(*deliveries):
    return states(*deliveries) == [("success", 1)] * len(deliveries)


def test_sends_overlap_up_to_concurrency_in_no_transaction_and_starve_nothing(
    worker, gates, eventually
):
    slow = [gates.enqueue(queue) for queue in [singles, digests] * 4]
    worker()
    eventually(lambda: sum(gates.starts(*slow)) >= 3, 30)
    Listener.ref("l").send.enqueue()
    eventually(lambda: Listener.ref("l").snapshot().reports)
    assert sum(gates.starts(*slow)) == 3
    gates.open()
    eventually(lambda: sent_once(*slow))
    assert gates.starts(*slow) == [1] * 8
    assert [stored(row).result for row in slow] == [{"in_transaction": False}] * 8


def test_a_slow_sends_claim_is_kept_alive_also_while_the_worker_stops(
    supervised_worker, gates, eventually
):
    slow = [gates.enqueue(singles), *(gates.enqueue(digests, digest_key="d") for _ in range(2))]
    child = supervised_worker(CLAIM_TTL=2)
    eventually(lambda: gates.starts(*slow) == [1, 1, 0], 30)

    def outlives_its_ttl():
        expiry = stored(slow[0]).claim_expires_at

        def a_rival_gets_nothing():
            assert singles.claim(None, "rival") + digests.claim(None, "rival") == []
            return all((stored(d).claim_expires_at - expiry).total_seconds() > 2 for d in slow)

        eventually(a_rival_gets_nothing, interval=0.1)

    outlives_its_ttl()
    child.send_signal(signal.SIGTERM)
    outlives_its_ttl()
    gates.open()
    assert child.wait() == 0
    assert sent_once(*slow)
    assert gates.starts(*slow) == [1, 1, 0]


def test_a_send_past_the_timeout_keeps_its_claim_and_its_late_result_counts(
    supervised_worker, gates, eventually
):
    hung = [gates.enqueue(queue, channel="outbox.impatient") for queue in (singles, digests)]
    child = supervised_worker()
    eventually(lambda: all(stored(row).timed_out_at for row in hung), 30)
    assert states(*hung) == [("in_flight", 0)] * 2
    child.wait_for_output("has passed its timeout of 1 s, and is still running")
    gates.open()
    later = gates.enqueue(singles, channel="outbox.impatient")
    eventually(lambda: sent_once(later))
    child.send_signal(signal.SIGTERM)
    assert (child.wait(), child.worker_failures) == (0, [])
    assert sent_once(*hung)
    assert gates.starts(*hung) == [1, 1]


def test_one_hung_send_among_ten_holds_up_none_and_alone_is_sent_again_after_a_kill(
    worker, supervised_worker, gates, eventually, queue
):
    hung = gates.enqueue(queue)
    nine = [gates.enqueue(queue, gate=None) for _ in range(9)]
    doomed = worker(CLAIM_TTL=2)
    eventually(lambda: sent_once(*nine) and gates.starts(hung) == [1], 30)
    doomed.kill()
    orphan = stored(hung)
    assert (orphan.status, orphan.attempts) == ("in_flight", 0)
    supervised_worker()
    eventually(lambda: gates.starts(hung) == [2], 30)
    assert stored(hung).claimed_at >= orphan.claim_expires_at
    gates.open()
    eventually(lambda: sent_once(hung, *nine))
    assert gates.starts(*nine) == [1] * 9


def test_two_workers_send_each_delivery_once_and_a_failure_fails_alone(worker, gates):
    made = [gates.enqueue(queue, gate=None) for queue in [singles, digests] * 20]
    for text in "same", "same", "other":
        outbox.enqueue("outbox.note", payload=text)
    children = [worker("--burst"), worker("--burst")]
    assert [child.wait() for child in children] == [0, 0]
    assert sent_once(*made)
    assert gates.starts(*made) == [1] * 40
    notes = Delivery.objects.filter(channel="outbox.note").values_list("status", flat=True)
    assert sorted(notes) == ["pending", "success", "success"]
