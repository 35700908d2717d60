"""What `ack` takes, and what each verdict writes."""

import subprocess
import sys
from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import transaction

from django_actors import outbox
from django_actors.exceptions import AckError
from django_actors.models import Delivery
from django_actors.signals import delivery_finished
from tests.harness.workspace import PROJECT_ROOT
from tests.outbox import actors  # noqa: F401
from tests.outbox.queues import DAY, HOUR, TICK, TTL, columns, stored

pytestmark = pytest.mark.django_db


@pytest.fixture
def claimed(queue, t0):
    queue.enqueue()
    return queue.claim(t0)[0]


def test_a_listed_row_or_a_bare_id_is_refused_before_any_query(claimed, django_assert_num_queries):
    [row] = Delivery.objects.filter(status="in_flight")
    for wrong in row, row.pk, row.delivery_id, str(row.delivery_id), None:
        with django_assert_num_queries(0):
            with pytest.raises(AckError) as refusal:
                outbox.ack(wrong, outbox.Success())
            with pytest.raises(AckError):
                outbox.ack_many([(claimed, outbox.Success()), (wrong, outbox.Success())])
            with pytest.raises(AckError):
                outbox.extend(wrong, TTL)
        assert refusal.value.code == "DELIVERY_NOT_ELIGIBLE"
    outbox.ack(claimed, outbox.Success())
    assert stored(claimed).attempts == 1


TYPED = """\
from datetime import timedelta
from django_actors import outbox
from django_actors.models import Delivery

for claimed in Delivery.objects.claim(node_id="a", limit=1, ttl=timedelta(seconds=1)):
    outbox.extend(claimed, timedelta(seconds=1))
    outbox.ack(claimed, outbox.Success(result=None))
    outbox.ack(claimed.id, outbox.Success())  # refused
    outbox.ack(claimed.delivery_id, outbox.Success())  # refused
    outbox.ack(claimed, outbox.Success(), node_id="a")  # refused
digest = Delivery.objects.claim_digest(node_id="a")
outbox.ack(digest[0], outbox.Retry("busy", after=timedelta(seconds=1)))
outbox.ack(digest[0].id, outbox.Success())  # refused
outbox.ack_many((record, outbox.Dead("no")) for record in digest)
for row in Delivery.objects.filter(status="in_flight"):
    outbox.ack(row, outbox.Success())  # refused
    outbox.extend(row, timedelta(seconds=1))  # refused
    outbox.ack_many([(row, outbox.Success())])  # refused
outbox.ack(outbox.enqueue("echo"), outbox.Success())  # refused
"""


@pytest.mark.databases("sqlite")
@pytest.mark.timeout(300)
@pytest.mark.slow
def test_mypy_rejects_a_row_or_an_id_and_accepts_the_round_trip(tmp_path):
    program = tmp_path / "round_trip.py"
    program.write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]
    run = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True, check=False)
    errors = [line for line in run.stdout.splitlines() if ": error:" in line]
    expected = [n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# refused")]
    assert [int(line.split(":")[1]) for line in errors] == expected, run.stdout + run.stderr


def test_a_vanished_row_is_refused_and_its_successor_is_untouched(queue, t0, claimed):
    Delivery.objects.all().delete()
    queue.enqueue()
    [successor] = queue.claim(t0)
    with pytest.raises(AckError) as refusal:
        outbox.ack(claimed, outbox.Dead("gone"), now=t0)
    assert refusal.value.code == "DELIVERY_NOT_ELIGIBLE"
    outbox.ack(successor, outbox.Success(), now=t0)
    assert stored(successor).status == "success"


@pytest.mark.parametrize(
    ("verdict", "status", "result", "error"),
    [
        (outbox.Success(), "success", None, None),
        (outbox.Success({"declined": True}), "success", {"declined": True}, None),
        (outbox.Retry("busy"), "pending", None, "busy"),
        (outbox.Dead("gone"), "dead", None, "gone"),
        (outbox.Suppressed("opted out"), "suppressed", None, "opted out"),
    ],
)
def test_an_ack_adds_one_attempt_and_clears_the_claim(
    queue, t0, claimed, verdict, status, result, error
):
    outbox.ack(claimed, verdict, now=t0)
    row = stored(claimed)
    assert (row.status, row.result, row.error, row.attempts) == (status, result, error, 1)
    assert (row.claimed_by, row.claimed_at, row.claim_expires_at) == (None, None, None)
    assert len(queue.claim(t0 + DAY)) == (status == "pending")


def test_results_come_back_exactly(queue, t0):
    results = [False, 0, "", [], {}, "null", 1.0, 10**30, {"z": 1e-7, "a": "😀'%s\\"}]
    for _ in results:
        queue.enqueue()
    records = queue.claim(t0)
    assert outbox.ack_many(zip(records, map(outbox.Success, results), strict=True), now=t0) == []
    assert repr([stored(record).result for record in records]) == repr(results)


def test_an_unstorable_result_is_dead_and_is_not_sent_again(queue, t0):
    cycle = []
    cycle.append(cycle)
    results = [object(), Decimal(1), float("nan"), "\0", "\ud800", {1: 2}, cycle, "x" * 2**20]
    results += [10**5000, b"x", {"\ud800": object()}]
    for _ in range(len(results) + 1):
        queue.enqueue()
    *records, healthy = queue.claim(t0, limit=100)
    pairs = zip([*records, healthy], map(outbox.Success, [*results, "ok"]), strict=True)
    assert outbox.ack_many(pairs, now=t0) == []
    for row in map(stored, records):
        assert (row.status, row.result, row.attempts) == ("dead", None, 1)
        assert "result" in row.error
    assert stored(healthy).result == "ok"
    assert queue.claim(t0 + DAY) == []


def test_an_error_that_cannot_be_printed_loses_no_ack(t0, claimed):
    class Response:
        def __str__(self):
            raise ValueError

    outbox.ack(claimed, outbox.Dead(Response()), now=t0)
    assert stored(claimed).status == "dead"
    assert "Response" in stored(claimed).error


@pytest.mark.parametrize("verdict", [None, "success", outbox.Success])
def test_what_is_no_verdict_is_refused_and_the_claim_holds(t0, claimed, verdict):
    before = columns(claimed)
    with pytest.raises(TypeError, match="Success"):
        outbox.ack(claimed, verdict, now=t0)
    assert columns(claimed) == before


def test_a_record_given_twice_to_ack_many_lands_once(t0, claimed):
    pairs = [(claimed, outbox.Success(1)), (claimed, outbox.Dead("again"))]
    assert outbox.ack_many(pairs, now=t0) == [claimed]
    assert (stored(claimed).status, stored(claimed).attempts) == ("success", 1)


def test_a_retry_is_due_exactly_after_its_delay_and_success_clears_its_error(queue, t0, claimed):
    outbox.ack(claimed, outbox.Retry("busy", after=HOUR), now=t0)
    assert queue.claim(t0 + HOUR - TICK) == []
    [again] = queue.claim(t0 + HOUR)
    assert (again.delivery_id, again.attempts) == (claimed.delivery_id, 1)
    outbox.ack(again, outbox.Success(), now=t0 + HOUR)
    assert (stored(again).error, stored(again).attempts) == (None, 2)


def fail_until_dead(queue, now, channel):
    """Gives the seconds between the attempts."""
    delivery, waits = queue.enqueue(channel), []
    for _ in range(100):
        [claimed] = queue.claim(now)
        outbox.ack(claimed, outbox.Retry("down"), now=now)
        row = stored(delivery)
        if row.status != "pending":
            break
        waits.append((row.next_attempt_at - now).total_seconds())
        now = row.next_attempt_at
    assert (row.status, row.error, row.attempts) == ("dead", "down", len(waits) + 1)
    return waits


def test_the_default_backoff_grows_is_capped_and_jittered_and_lasts_about_a_day(queue, t0):
    waits = fail_until_dead(queue, t0, "echo")
    assert 0.7 * DAY < timedelta(seconds=sum(waits)) < 1.5 * DAY
    assert waits[0] < waits[2] < waits[4] < waits[6]
    assert waits[-1] < 1.5 * waits[-3]
    assert waits != fail_until_dead(queue, t0, "echo")


def test_max_attempts_and_backoff_are_the_channels_own(queue, t0):
    first, second = fail_until_dead(queue, t0, "outbox.thrice")
    assert 50 <= first <= 100 < second <= 200


def test_backoff_may_be_a_function_of_the_attempts(queue, t0):
    assert fail_until_dead(queue, t0, "outbox.linear")[:3] == [7, 14, 21]


def test_a_backoff_function_that_raises_loses_no_ack(queue, t0):
    queue.enqueue("outbox.bad-backoff")
    [claimed] = queue.claim(t0)
    outbox.ack(claimed, outbox.Retry("down"), now=t0)
    assert stored(claimed).status == "pending"
    assert stored(claimed).next_attempt_at > t0


def test_an_ack_rolls_back_with_the_callers_transaction(t0, claimed):
    with transaction.atomic():
        outbox.ack(claimed, outbox.Dead("undone"), now=t0)
        transaction.set_rollback(True)
    outbox.ack(claimed, outbox.Success(), now=t0)
    assert (stored(claimed).status, stored(claimed).attempts) == ("success", 1)


@pytest.mark.django_db(transaction=True)
def test_the_signal_follows_the_commit_and_cannot_undo_it(t0, claimed):
    seen = []

    def receiver(delivery_id, status, **kwargs):
        seen.append((delivery_id, status))
        raise ValueError("a broken receiver")

    delivery_finished.connect(receiver)
    try:
        with transaction.atomic():
            outbox.ack(claimed, outbox.Success(), now=t0)
            assert seen == []
    finally:
        delivery_finished.disconnect(receiver)
    assert seen == [(claimed.delivery_id, "success")]
    assert stored(claimed).status == "success"
