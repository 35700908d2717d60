"""Slow results, large payloads and long backlogs hold up no other work."""

import pytest
from django.db import transaction

from django_actors import bulk
from django_actors.models import Delivery
from tests.executors import actors
from tests.executors.probes import PATIENCE
from tests.executors.workers import ended, result_of, stored
from tests.harness.concurrency import eventually

on_one_database = pytest.mark.databases("sqlite")


@on_one_database
def test_a_result_that_raises_while_it_is_encoded_ends_only_its_own_send():
    with transaction.atomic():
        bad, good = (actors.encoding.enqueue(payload=text) for text in ("raise", ""))
    assert (ended(bad).status, stored(bad).attempts) == ("dead", 1)
    assert "The receipt cannot be written." in stored(bad).error
    assert result_of(good) == {"text": ""}


@on_one_database
def test_a_result_that_is_slow_to_encode_delays_no_other_ack(probe):
    slow = actors.encoding.enqueue(payload=probe)
    probe.wait_for("start")
    assert result_of(actors.encoding.enqueue(payload=""))
    assert result_of(actors.plain.enqueue())
    probe.open_gate()
    assert result_of(slow) == {"text": probe}


def test_large_payloads_behind_small_ones_are_claimed_a_few_at_a_time(probe):
    with transaction.atomic():
        with bulk():
            for _ in range(1500):
                actors.large.enqueue()
        for _ in range(50):
            actors.large.enqueue(recipient=probe, payload="x" * 1_000_000)
    probe.wait_for("start", 4)
    large = Delivery.objects.filter(channel="executors.large", recipient=probe)
    # Four are running, and 16 MiB may wait behind them.
    assert 4 <= large.filter(claim_count__gt=0).count() <= 4 + 17
    large.delete()


def test_an_urgent_digest_goes_out_while_128_threads_work_through_a_backlog(probe):
    with bulk():
        for _ in range(3000):
            actors.crowded.enqueue(payload=probe)
    backlog = Delivery.objects.filter(channel="executors.crowded")
    eventually(backlog.filter(status="success").exists, PATIENCE)
    assert result_of(actors.crowded.enqueue(digest_key="alerts", priority=100)) == 1
    assert backlog.filter(status="pending").count() > 1000
