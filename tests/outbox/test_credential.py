"""An ack lands only under the claim that it names.

`tox -e mutation` runs this file with the credential taken out of the ack. Every test of a
`TestRefusals...` class must then fail, and every test of `TestControls` must still pass.
"""

import pytest

from django_actors import outbox
from django_actors.exceptions import AckError
from tests.outbox.queues import TICK, TTL, columns, stored

pytestmark = pytest.mark.django_db

VERDICTS = [outbox.Success(1), outbox.Retry("e"), outbox.Dead("e"), outbox.Suppressed("e")]


def assert_ack_refused(claimed, now, verdict=VERDICTS[0]):
    before = columns(claimed)
    with pytest.raises(AckError) as refusal:
        outbox.ack(claimed, verdict, now=now)
    assert refusal.value.code == "DELIVERY_NOT_ELIGIBLE"
    assert columns(claimed) == before


def assert_ack_lands(claimed, now, attempts=1):
    outbox.ack(claimed, outbox.Success("landed"), now=now)
    row = stored(claimed)
    assert (row.status, row.result, row.attempts) == ("success", "landed", attempts)
    assert (row.claimed_by, row.claimed_at, row.claim_expires_at) == (None, None, None)


@pytest.fixture
def first(queue, t0):
    queue.enqueue()
    [claimed] = queue.claim(t0, "a")
    return claimed


class TestRefusals:
    @pytest.mark.parametrize("verdict", VERDICTS, ids=lambda verdict: type(verdict).__name__)
    def test_a_late_ack_after_a_takeover(self, queue, t0, first, verdict):
        [second] = queue.claim(t0 + TTL + TICK, "b")
        assert_ack_refused(first, t0 + TTL + TICK, verdict)
        row = stored(first)
        assert (row.status, row.claimed_by, row.attempts) == ("in_flight", "b", 0)
        assert_ack_lands(second, t0 + TTL + TICK)

    def test_a_late_ack_after_the_new_holder_has_finished(self, queue, t0, first):
        [second] = queue.claim(t0 + 2 * TTL, "b")
        assert_ack_lands(second, t0 + 2 * TTL)
        assert_ack_refused(first, t0 + 2 * TTL, outbox.Retry("late"))

    def test_the_older_record_when_the_same_node_claims_again(self, queue, t0, first):
        [second] = queue.claim(t0 + 2 * TTL, "a")
        assert_ack_refused(first, t0 + 2 * TTL)
        assert_ack_lands(second, t0 + 2 * TTL)

    @pytest.mark.parametrize("verdict", VERDICTS[:2], ids=["finished", "pending"])
    def test_a_second_ack(self, t0, first, verdict):
        outbox.ack(first, verdict, now=t0)
        assert_ack_refused(first, t0)

    def test_extending_a_claim_that_was_taken_over(self, queue, t0, first):
        queue.claim(t0 + 2 * TTL, "b")
        before = columns(first)
        with pytest.raises(AckError):
            outbox.extend(first, 10 * TTL, now=t0 + 2 * TTL)
        assert columns(first) == before

    def test_ack_many_gives_back_the_lost_records_and_lands_the_others(self, queue, t0, first):
        queue.enqueue()
        [kept] = queue.claim(t0, "a", ttl=10 * TTL)
        queue.claim(t0 + 2 * TTL, "b")
        before = columns(first)
        pairs = ((claimed, outbox.Success()) for claimed in (first, kept))
        assert outbox.ack_many(pairs, now=t0 + 2 * TTL) == [first]
        assert columns(first) == before
        assert stored(kept).status == "success"


class TestRefusalsThatOnlyTheCounterMakes:
    def test_the_older_record_of_the_same_node_and_instant(self, queue, t0, first):
        outbox.ack(first, outbox.Retry("busy", after=0), now=t0)
        [second] = queue.claim(t0, "a")
        assert (second.claimed_by, second.claimed_at) == (first.claimed_by, first.claimed_at)
        assert_ack_refused(first, t0)
        assert_ack_lands(second, t0, attempts=2)


class TestControls:
    def test_a_claim_inside_the_ttl_takes_nothing_and_the_ack_lands(self, queue, t0, first):
        assert queue.claim(t0 + TTL - TICK, "b") == []
        assert_ack_lands(first, t0 + TTL - TICK)

    def test_an_expired_claim_that_nobody_took_may_still_ack(self, t0, first):
        assert_ack_lands(first, t0 + 100 * TTL)

    def test_the_new_holder_acks_after_a_takeover(self, queue, t0, first):
        [second] = queue.claim(t0 + 2 * TTL, "b")
        assert second.delivery_id == first.delivery_id
        assert_ack_lands(second, t0 + 2 * TTL)

    def test_the_newer_record_of_the_same_node_and_instant_acks(self, queue, t0, first):
        outbox.ack(first, outbox.Retry("busy", after=0), now=t0)
        [second] = queue.claim(t0, "a")
        assert_ack_lands(second, t0, attempts=2)

    def test_an_extended_claim_outlives_its_ttl_and_its_record_acks(self, queue, t0, first):
        outbox.extend(first, 5 * TTL, now=t0 + TTL / 2)
        assert stored(first).claim_expires_at == t0 + 5.5 * TTL
        assert queue.claim(t0 + 5 * TTL, "b") == []
        assert_ack_lands(first, t0 + 5 * TTL)

    def test_ack_many_gives_back_nothing_when_every_claim_holds(self, queue, t0, first):
        queue.enqueue()
        [other] = queue.claim(t0, "b")
        assert outbox.ack_many([(first, VERDICTS[0]), (other, VERDICTS[2])], now=t0) == []
        assert [stored(first).status, stored(other).status] == ["success", "dead"]
