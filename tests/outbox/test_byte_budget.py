"""A worker's claim has a budget in bytes, so that a backlog of large payloads fits in memory."""

import tracemalloc

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_actors import outbox
from django_actors.db import database
from django_actors.deliveries.claim import claim
from django_actors.deliveries.claim_request import ClaimRequest
from django_actors.deliveries.fairness import FairnessState
from django_actors.models import Delivery
from tests.outbox import actors  # noqa: F401
from tests.outbox.queues import HOUR, TTL, QueueDriver, ids, payloads

pytestmark = pytest.mark.django_db

SIZE = 50_000
#: Stored with its two quotes, this payload takes `SIZE` bytes.
LARGE = "x" * (SIZE - 2)
SINGLES, DIGESTS = QueueDriver("claim"), QueueDriver("claim_digest")


@pytest.fixture
def claim_within(t0):
    """Claim as one worker does, which remembers its earlier claims."""
    fairness = FairnessState(repeatable=True)

    def claim_within(max_bytes, queue=SINGLES, **options):
        request = ClaimRequest(
            node_id="a",
            ttl=TTL,
            fairness=fairness,
            max_bytes=max_bytes,
            digests=queue.method == "claim_digest",
            **{"channels": ["echo"], "limit": 100, "now": t0, **options},
        )
        return claim(database(), request)

    return claim_within


def test_a_claim_ends_where_its_bytes_do_and_the_next_goes_on_from_there(queue, claim_within):
    made = [queue.enqueue(payload=LARGE) for _ in range(5)]
    first, second = claim_within(3 * SIZE, queue), claim_within(3 * SIZE, queue)
    assert (ids(first.claimed), first.is_out_of_bytes) == (ids(made[:3]), True)
    assert (ids(second.claimed), second.is_out_of_bytes) == (ids(made[3:]), False)
    assert first.sizes == {delivery.pk: SIZE for delivery in made[:3]}
    assert payloads(first.claimed + second.claimed) == [LARGE] * 5


def test_a_claim_that_its_limit_ends_is_not_out_of_bytes(queue, claim_within):
    for _ in range(3):
        queue.enqueue(payload=LARGE)
    result = claim_within(2 * SIZE, queue, limit=2)
    assert (len(result.claimed), result.is_out_of_bytes) == (2, False)


@pytest.mark.parametrize("min_sends", [0, 1, 3])
def test_the_least_number_of_sends_is_claimed_whatever_their_size(queue, claim_within, min_sends):
    for _ in range(7):
        queue.enqueue(payload=LARGE)
    for _ in range(2):
        result = claim_within(0, queue, min_sends=min_sends)
        assert (payloads(result.claimed), result.is_out_of_bytes) == ([LARGE] * min_sends, True)


def test_a_small_delivery_does_not_overtake_a_large_one(queue, claim_within):
    small = queue.enqueue()
    urgent = [queue.enqueue(payload=LARGE, priority=1) for _ in range(2)]
    assert ids(claim_within(SIZE + 100, queue).claimed) == ids(urgent[:1])
    assert ids(claim_within(SIZE + 100, queue).claimed) == ids([urgent[1], small])


def test_a_fairness_key_whose_delivery_did_not_fit_keeps_its_turn(queue, claim_within):
    for key in "abcd" * 2:
        queue.enqueue(payload=LARGE, fairness_key=key)
    keys = [row.fairness_key for _ in range(8) for row in claim_within(SIZE, queue).claimed]
    assert sorted(keys[:4]) == [*"abcd"]
    assert keys[4:] == keys[:4]


def test_a_delivery_that_did_not_fit_uses_none_of_the_rate(claim_within, declare):
    declare(rate="1/m")
    outbox.enqueue("work", payload=LARGE)
    assert claim_within(0, min_sends=0, channels=["work"]).is_out_of_bytes
    assert len(claim_within(SIZE, channels=["work"]).claimed) == 1


def test_a_takeover_counts_with_the_progress_that_it_saved(queue, claim_within, t0):
    for _ in range(3):
        queue.enqueue()
    queue.claim(t0)
    Delivery.objects.update(progress=LARGE)
    result = claim_within(2 * SIZE + 100, queue, now=t0 + HOUR)
    assert [(row.progress, len(row.failures)) for row in result.claimed] == [(LARGE, 1)] * 2
    assert result.is_out_of_bytes
    assert Delivery.objects.filter(lost_claims=0).count() == 1


def test_a_digest_is_claimed_whole_or_left_unsealed(claim_within):
    for key in "aaabbb":
        outbox.enqueue("echo", payload=LARGE, digest_key=key)
    result = claim_within(5 * SIZE, DIGESTS)
    assert [(row.digest_key, row.payload) for row in result.claimed] == [("a", LARGE)] * 3
    assert Delivery.objects.filter(status="pending", digest_id=None).count() == 3


def test_a_size_is_in_bytes_and_not_in_characters(queue, claim_within):
    queue.enqueue(payload="é" * 1000)
    [size] = claim_within(None, queue).sizes.values()
    assert size > 2000


@pytest.mark.parametrize(
    ("queue", "options"), [(SINGLES, {}), (DIGESTS, {"digest_key": "k"})], ids=["single", "digest"]
)
def test_payloads_beyond_the_budget_are_not_read(claim_within, queue, options):
    queue.enqueue(payload="small")
    for _ in range(40):
        queue.enqueue(payload=LARGE, **options)
    tracemalloc.start()
    try:
        result = claim_within(SIZE // 2, queue)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert payloads(result.claimed) == ["small"]
    assert peak < 10 * SIZE


def test_small_deliveries_behind_large_ones_fill_the_claim(claim_within):
    outbox.enqueue("echo", payload=LARGE)
    assert len(claim_within(2 * SIZE).claimed) == 1
    small = [outbox.enqueue("echo") for _ in range(20)]
    result = claim_within(2 * SIZE)
    assert (ids(result.claimed), result.is_out_of_bytes) == (ids(small), False)


def test_a_budget_adds_no_statement_to_a_claim_of_small_deliveries(queue, claim_within):
    for _ in range(15):
        queue.enqueue(payload="small")
    counts = []
    for max_bytes in None, None, SIZE:
        with CaptureQueriesContext(connection) as statements:
            assert len(claim_within(max_bytes, queue, limit=5).claimed) == 5
        counts.append(len(statements))
    assert counts[2] == counts[1]
