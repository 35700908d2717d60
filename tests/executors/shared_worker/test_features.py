"""The library's other features work for a task or a send in a child process."""

from contextvars import Context
from decimal import Decimal

import pytest
from django.db import transaction
from django.utils import translation
from pydantic import SecretStr

from django_actors import outbox
from tests.executors import actors, tasks
from tests.executors.probes import PATIENCE
from tests.executors.workers import ended, on, result_of, stored, stored_once
from tests.harness.concurrency import eventually
from tests.harness.markers import columns_holding
from tests.testapp.models import Note

CARD = "4111-1111-1111-1234"
PAYMENT = actors.Payment(amount=Decimal("1.10"), card=SecretStr(CARD))
on_one_database = pytest.mark.databases("sqlite")


@pytest.fixture
def acme():
    token = actors.tenant.set("acme")
    yield
    actors.tenant.reset(token)


def confirmation_of(sent):
    return outbox.wait(sent.delivery_id, PATIENCE).result


@on_one_database
@pytest.mark.usefixtures("acme")
def test_a_task_has_what_its_sender_carried_and_nothing_of_an_earlier_task():
    task = on("one-child", tasks.context_values)
    with translation.override("de"):
        assert result_of(task.enqueue()) == ["acme", "de", "default"]
    assert result_of(Context().run(task.enqueue)) == [None, "en-us", "default"]


def test_a_typed_payload_and_result_keep_their_types_and_their_secrets(worker):
    confirmation = confirmation_of(actors.pay.enqueue(payload=PAYMENT))
    assert confirmation.pid != worker.process.pid
    assert confirmation.doubled == Decimal("2.20")
    assert confirmation.token.get_secret_value() == CARD[::-1]
    assert not columns_holding(CARD) | columns_holding(CARD[::-1])


@on_one_database
@pytest.mark.parametrize("how", ["raise", "dead", "suppressed"])
def test_a_secret_is_in_no_stored_error_and_no_log(worker, how):
    row = ended(actors.pay.enqueue(recipient=how, payload=PAYMENT))
    assert "********** was declined" in row.error
    if row.status == "dead":
        worker.wait_for_log(f"{row.delivery_id} on channel executors.pay ended dead")
    assert not columns_holding(CARD)
    assert CARD not in worker.supervisor.output


def test_a_digest_is_one_send(worker):
    with transaction.atomic():
        sent = [actors.pay.enqueue(payload=PAYMENT, digest_key="day") for _ in range(3)]
    confirmations = [confirmation_of(each) for each in sent]
    assert {each.doubled for each in confirmations} == {Decimal("6.60")}
    assert confirmations[0].pid != worker.process.pid


@pytest.mark.usefixtures("acme")
def test_the_report_reaches_its_operation_typed_and_in_the_senders_tenant():
    actors.pay.enqueue(payload=PAYMENT, reply_to=actors.Cashier.ref("till").paid)
    note = eventually(Note.objects.filter(text__startswith="till").first, PATIENCE)
    assert note.text == "till Decimal('2.20') acme"


@on_one_database
@pytest.mark.parametrize(
    ("verdict", "status", "error", "signalled"),
    [
        ("success", "success", None, "SUCCESSFUL"),
        ("retry", "dead", "busy", "FAILED"),
        ("dead", "dead", "CannotBePickled: locked", "FAILED"),
        ("suppressed", "suppressed", "opted out", "FAILED"),
        ("no JSON", "dead", "TypeError: Unsupported type: <class 'set'>", "FAILED"),
    ],
)
def test_each_verdict_is_stored_and_is_signalled_in_the_child(
    probe, verdict, status, error, signalled
):
    row = ended(on("one-child", tasks.overhear_signals).enqueue(probe, verdict))
    assert (row.status, row.error, probe.events) == (status, error, [signalled])
    assert row.result == ({"pages": 3} if status == "success" else None)


@on_one_database
def test_a_snooze_spends_no_attempt():
    result = on("one-child", tasks.answer).enqueue("snooze")
    row = stored_once(result, status="pending", claim_count__gt=0)
    assert row.attempts == 0
    assert round((row.next_attempt_at - row.created_at).total_seconds() / 3600) == 1


def test_progress_outlasts_a_crash_and_a_failure():
    result = tasks.count_pages.enqueue(crashes=True)
    assert result_of(result) == stored(result).progress == [0, 1, 2]


def test_saving_progress_extends_a_claim_that_is_about_to_expire_and_shortens_none():
    assert result_of(tasks.save_progress_with_claim_left.enqueue(0)) > 2
    assert result_of(tasks.save_progress_with_claim_left.enqueue(600)) == 0


@pytest.mark.parametrize("queue", ["default", "threads"])
def test_an_async_task_saves_progress(queue):
    result = on(queue, tasks.acount_pages).enqueue()
    assert result_of(result) == [False, False]
    assert (stored(result).progress, stored(result).attempts) == (3, 1)
