"""What a found message says, and waiting for it."""

import dataclasses
from datetime import timedelta
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync

from django_actors import find_by
from django_actors.exceptions import (
    CallTimeout,
    MessageCancelled,
    MessageFailed,
    MessageGone,
    Rejected,
)
from django_actors.testing import drain
from tests.lookup.till import finish, prune
from tests.testapp.actors import Journal

either_way = pytest.mark.parametrize("how", ["call", "enqueue"])


def facts(till):
    outcome = till.find_by(idempotency_key="k").outcome()
    return outcome.status, outcome.result, outcome.error, outcome.rejection, outcome.attempts


def test_a_message_that_has_not_run_is_pending(till):
    till.pay.using(idempotency_key="k").enqueue()
    assert facts(till) == ("pending", None, None, None, 0)


def test_a_message_for_later_is_scheduled(till):
    till.pay.using(idempotency_key="k", run_after=timedelta(hours=1)).enqueue()
    assert facts(till) == ("scheduled", None, None, None, 0)


def test_a_cancelled_message_says_so(till):
    till.pay.using(idempotency_key="k").enqueue().cancel()
    assert facts(till) == ("cancelled", None, None, None, 0)


@either_way
def test_a_completed_message_keeps_its_result(till, how):
    finish(till, "k", how)
    assert facts(till) == ("completed", 1, None, None, 1)


@either_way
def test_a_rejected_message_keeps_its_rejection(till, how):
    finish(till, "k", how, ending="rejected")
    status, result, error, rejection, attempts = facts(till)
    assert (status, result, error, attempts) == ("rejected", None, None, 1)
    assert (rejection.code, rejection.message) == ("declined", "The card was declined.")
    assert rejection.details == {"owner": "ada"}


@either_way
def test_a_dead_message_keeps_its_error(till, how):
    finish(till, "k", how, ending="dead")
    status, result, error, rejection, attempts = facts(till)
    assert (status, result, rejection, attempts) == ("dead", None, None, 1)
    assert (error.name, error.message) == ("NonRetryableError", "The till is jammed.")


def test_a_message_that_succeeded_on_a_later_attempt_shows_no_error(db, actors_settings):
    actors_settings(RETRY_BACKOFF=0.001)
    sent = Journal.ref("j").fail.enqueue("a", times=2)
    assert sent.wait() == 1
    outcome = find_by(request_id=sent.request_id).outcome()
    assert (outcome.status, outcome.error, outcome.attempts) == ("completed", None, 3)


def test_a_found_result_has_its_type(till):
    till.weigh.using(idempotency_key="k")(Decimal("1.10"), set(), {})
    found = till.find_by(idempotency_key="k")
    assert repr(found.outcome().result) == repr(found.wait()) == "Decimal('1.10')"


def test_the_status_is_text(till):
    status = till.pay.enqueue().outcome().status
    assert isinstance(status, str)
    assert f"{status}" == str(status) == status.value == "pending"


def test_an_outcome_is_frozen_and_the_next_one_is_fresh(till):
    sent = till.pay.enqueue()
    before = sent.outcome()
    with pytest.raises(dataclasses.FrozenInstanceError):
        before.status = "completed"
    drain()
    assert (before.status, sent.outcome().status) == ("pending", "completed")


def test_an_outcome_costs_one_statement(till, django_assert_num_queries):
    finish(till, "k")
    found = till.find_by(idempotency_key="k")
    with django_assert_num_queries(1):
        assert found.outcome().result == 1


def test_waiting_needs_no_worker_and_runs_earlier_mail_first(till):
    till.pay.enqueue()
    till.pay.using(idempotency_key="k").enqueue()
    assert till.find_by(idempotency_key="k").wait() == 2


def test_waiting_raises_as_a_call_would(till):
    till.pay.using(idempotency_key="no").enqueue(ending="rejected")
    dead = till.pay.using(idempotency_key="jam").enqueue(ending="dead")
    for _ in ("running it", "reading it back"):
        with pytest.raises(Rejected) as rejected:
            till.find_by(idempotency_key="no").wait()
        assert (rejected.value.code, rejected.value.details) == ("declined", {"owner": "ada"})
        with pytest.raises(MessageFailed) as failed:
            till.find_by(idempotency_key="jam").wait()
        assert (failed.value.error.name, failed.value.reference) == ("NonRetryableError", dead)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("timeout", [0, timedelta(milliseconds=20)])
def test_waiting_too_long_gives_a_time_out_that_follows_the_message(till, timeout):
    sent = till.pay.using(run_after=timedelta(hours=1)).enqueue()
    with pytest.raises(CallTimeout) as late:
        find_by(request_id=sent.request_id).wait(timeout=timeout)
    assert late.value.reference == sent
    assert sent.outcome().status == "scheduled"


def test_waiting_on_a_cancelled_message_says_so(till):
    sent = till.pay.enqueue()
    sent.cancel()
    with pytest.raises(MessageCancelled):
        sent.wait()


@pytest.mark.parametrize("method", ["outcome", "wait", "cancel", "retry"])
def test_a_reference_whose_row_is_gone_says_so(till, method):
    finish(till, "k")
    use = getattr(till.find_by(idempotency_key="k"), method)
    use()
    prune()
    with pytest.raises(MessageGone) as gone:
        use()
    assert type(gone.value) is MessageGone


def test_a_pruned_message_that_never_ran_is_not_blamed_on_a_destroy(till):
    sent = till.pay.enqueue()
    sent.cancel()
    prune()
    with pytest.raises(MessageGone) as gone:
        sent.outcome()
    assert type(gone.value) is MessageGone


def test_a_reference_has_async_twins(till):
    sent = till.pay.enqueue()

    async def follow():
        before = await sent.aoutcome()
        return before.status, await sent.await_(), await sent.acancel(), await sent.aretry()

    assert async_to_sync(follow)() == ("pending", 1, False, False)
