"""Rows that go out as one."""

import pytest

from django_actors import outbox, testing
from django_actors.models import Delivery
from tests.outbox import actors  # noqa: F401
from tests.outbox.queues import DAY, HOUR, TICK, TTL, QueueDriver, ids, stored

pytestmark = pytest.mark.django_db

claim_digest = QueueDriver("claim_digest").claim


def rows(count, channel="echo", digest_key="daily", **options):
    return [outbox.enqueue(channel, digest_key=digest_key, **options) for _ in range(count)]


def digests(records):
    found = {}
    for record in records:
        found.setdefault(record.digest_id, []).append(record.delivery_id)
    return found


def test_each_claim_takes_only_its_own_kind(t0):
    grouped, single = rows(2), outbox.enqueue("echo")
    assert ids(QueueDriver("claim").claim(t0)) == ids([single])
    assert ids(claim_digest(t0 + 2 * TTL)) == ids(grouped)
    assert ids(QueueDriver("claim").claim(t0 + 4 * TTL)) == ids([single])


def test_channel_recipient_and_exact_key_make_a_digest_and_limit_counts_digests(t0):
    groups = [rows(3, digest_key=key) for key in ("a", "A", "á", "a ")]
    groups += [rows(2, digest_key="a", recipient=to) for to in ("ada", "Ada")]
    groups += [rows(2, "outbox.thrice", "a")]
    assert list(digests(claim_digest(t0, limit=2)).values()) == [ids(g) for g in groups[:2]]
    assert list(digests(claim_digest(t0)).values()) == [ids(g) for g in groups[2:]]


def test_the_whole_group_goes_once_its_earliest_row_is_due(t0):
    group = rows(1, run_after=t0 + DAY) + rows(1, run_after=t0 + HOUR)
    assert claim_digest(t0 + HOUR - TICK) == []
    assert sorted(ids(claim_digest(t0 + HOUR))) == sorted(ids(group))


@pytest.mark.parametrize("retried", [True, False], ids=["retried", "claim lost"])
def test_a_sealed_digest_keeps_its_id_and_rows_and_later_rows_start_another(t0, retried):
    rows(3)
    sealed = claim_digest(t0)
    later = rows(2)
    if retried:
        assert outbox.ack_many([(r, outbox.Retry("down")) for r in sealed], now=t0) == []
    again = digests(claim_digest(t0 + HOUR, "b"))
    assert again.pop(sealed[0].digest_id) == ids(sealed)
    assert list(again.values()) == [ids(later)]


def test_a_new_group_does_not_wait_for_a_sealed_one_or_bring_it_forward(t0):
    rows(2)
    outbox.ack_many([(r, outbox.Retry("down", after=DAY)) for r in claim_digest(t0)], now=t0)
    later = rows(1)
    assert ids(claim_digest(t0)) == ids(later)


def test_a_retry_with_jitter_does_not_split_the_digest(t0):
    group = rows(20)
    for record in claim_digest(t0):
        outbox.ack(record, outbox.Retry("down"), now=t0)
    earliest = min(stored(row).next_attempt_at for row in group)
    assert ids(claim_digest(earliest)) == ids(group)


def test_rows_of_a_digest_that_fail_together_wait_one_backoff(t0):
    group = rows(20)
    outbox.ack_many([(record, outbox.Retry("down")) for record in claim_digest(t0)], now=t0)
    assert len({stored(row).next_attempt_at for row in group}) == 1


def test_a_digest_holds_500_rows_and_the_rest_start_another(t0):
    group = rows(502)
    first = claim_digest(t0, limit=1)
    assert ids(first) == ids(group[:500])
    outbox.ack_many([(record, outbox.Retry("down", after=0)) for record in first], now=t0)
    again = digests(claim_digest(t0))
    assert again.pop(first[0].digest_id) == ids(first)
    assert list(again.values()) == [ids(group[500:])]


def test_each_record_is_acked_by_itself_and_a_finished_row_is_not_sent_again(t0):
    rows(3)
    done, retried, held = claim_digest(t0)
    outbox.ack(done, outbox.Success(), now=t0)
    outbox.ack(retried, outbox.Retry("down", after=0), now=t0)
    assert stored(held).status == "in_flight"
    assert claim_digest(t0 + TTL / 2, "b") == []
    assert digests(claim_digest(t0 + 2 * TTL, "b")) == {done.digest_id: ids([retried, held])}


def test_a_takeover_refuses_every_record_of_the_old_claim(t0):
    rows(3)
    old, new = claim_digest(t0, "a"), claim_digest(t0 + 2 * TTL, "b")
    pairs = [(record, outbox.Success(record.claimed_by)) for record in old + new]
    assert outbox.ack_many(pairs, now=t0 + 2 * TTL) == old
    assert [(row.result, row.attempts) for row in Delivery.objects.all()] == [("b", 1)] * 3


def test_a_digest_with_one_extended_record_is_not_split_by_a_takeover(t0):
    group = rows(3)
    outbox.extend(claim_digest(t0)[1], HOUR, now=t0)
    assert claim_digest(t0 + 2 * TTL, "b") == []
    assert ids(claim_digest(t0 + 2 * HOUR, "b")) == ids(group)


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "America/Chicago"])
def test_many_digests_that_cannot_be_taken_hide_none_that_can(t0, settings, zone):
    settings.TIME_ZONE = zone
    for key in range(210):
        rows(2, digest_key=key)
    halves = claim_digest(t0, limit=210, ttl=DAY)[::2]
    outbox.ack_many([(record, outbox.Retry("down", after=0)) for record in halves], now=t0)
    fresh = rows(1, run_after=t0 + TTL)
    assert ids(claim_digest(t0 + HOUR, "b")) == ids(fresh)


def test_cancelled_and_expired_rows_are_left_out(t0):
    [cancelled], [expired], kept = rows(1), rows(1, expires_at=t0 - TICK), rows(2)
    outbox.cancel(cancelled.delivery_id)
    assert ids(claim_digest(t0)) == ids(kept)
    assert stored(expired).status == "suppressed"


def test_a_row_that_expires_does_not_make_the_rest_due(t0):
    rows(1, run_after=t0 + DAY, expires_at=t0 + HOUR)
    kept = rows(1, run_after=t0 + DAY)
    assert claim_digest(t0 + 2 * HOUR) == []
    assert ids(claim_digest(t0 + DAY)) == ids(kept)


def test_a_digest_that_loses_ten_claims_is_dead_as_a_whole(t0):
    group = rows(3)
    assert [len(claim_digest(t0 + 2 * n * TTL)) for n in range(11)] == [3] * 10 + [0]
    assert {stored(row).status for row in group} == {"dead"}


seen = []


@outbox.channel("outbox.summary")
def summary(delivery):
    return "single"


@summary.digest
def summarize(digest):
    seen.append(digest)
    return len(digest.deliveries)


def test_the_digest_function_gets_each_digest_once_and_its_result_goes_to_every_row():
    seen.clear()
    group = rows(3, "outbox.summary", recipient="ada")
    testing.drain()
    [digest] = seen
    assert isinstance(digest, outbox.Digest)
    assert (digest.recipient, digests(digest.deliveries)) == ("ada", {digest.digest_id: ids(group)})
    assert [(stored(row).status, stored(row).result) for row in group] == [("success", 3)] * 3
