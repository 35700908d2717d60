"""Typed channels, and reports that are typed or have arguments bound beside them."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from typing import Annotated

import pytest
from asgiref.sync import async_to_sync
from django.core.checks import run_checks
from pydantic import BaseModel
from typing_extensions import TypeAliasType

from django_actors import SYSTEM, Actor, MessageReport, operation, outbox, testing
from django_actors.exceptions import IdempotencyConflict, InvalidPayload, Unauthorized
from django_actors.models import Delivery, Message
from tests.outbox.actors import Clerk
from tests.outbox.queues import stored, take

pytestmark = pytest.mark.django_db


class Charge(BaseModel):
    amount: Decimal
    memo: str | None = None


@dataclass
class Receipt:
    day: date


CHARGE, RECEIPT = Charge(amount=Decimal("9.90")), Receipt(date(2031, 1, 6))
Charged = TypeAliasType("Charged", outbox.DeliveryReport[Charge, Receipt])
heard = []


class Checkout(Actor):
    @operation
    def pay(self, order: int) -> None:
        outbox.enqueue("work", payload=CHARGE, reply_to=partial(self.charged, order=order))

    @operation
    def charged(self, report: outbox.DeliveryReport[Charge, Receipt], order: int) -> None:
        heard.append((report, order))

    @operation
    def aliased(self, report: Charged) -> None:
        heard.append(report)

    @operation
    def annotated(self, note: Charge, outcome: Annotated[outbox.DeliveryReport, ""]) -> None:
        heard.append((outcome, note))

    @operation
    def priced(self, answer: MessageReport[dict[int, Decimal]], report: date, n: int = 3) -> None:
        heard.append((answer.outcome.result, report, n))

    @operation
    def other(self, report: outbox.DeliveryReport[Receipt, None]) -> None: ...


checkout = Checkout.ref("t")


def send(delivery: "outbox.ClaimedDelivery[Charge]") -> Receipt | outbox.Snooze:
    heard.append(delivery.payload)
    return RECEIPT


@pytest.fixture
def charge(declare):
    heard.clear()
    return declare(send)


def test_payload_result_and_report_come_back_as_they_went_in(charge):
    checkout.pay(7)
    testing.drain(raise_errors=True)
    payload, (report, order) = heard
    assert (payload, report.payload, report.result, order) == (CHARGE, CHARGE, RECEIPT, 7)
    assert payload.model_fields_set == report.payload.model_fields_set == {"amount"}
    row = Delivery.objects.get()
    assert (row.payload, row.result) == ({"amount": "9.90", "memo": None}, {"day": "2031-01-06"})
    assert outbox.wait(row.delivery_id) == report


def test_a_typed_report_of_a_failure_has_no_result(charge):
    async_to_sync(charge.aenqueue)(payload=CHARGE, reply_to=checkout.aliased)
    with testing.fake_channel("work", outbox.Dead("declined")) as sent:
        testing.drain(raise_errors=True)
    assert sent[0].payload == CHARGE
    assert [(r.status, r.result, r.payload) for r in heard] == [("dead", None, CHARGE)]


def test_a_bare_report_stays_plain_json_and_need_not_be_the_first_parameter(charge):
    charge.enqueue(payload=CHARGE, reply_to=partial(checkout.annotated, note=CHARGE))
    testing.drain(raise_errors=True)
    report, note = heard[1]
    assert (report.result, note, note.model_fields_set) == (
        {"day": "2031-01-06"},
        CHARGE,
        {"amount"},
    )


def test_a_claim_by_hand_is_typed_too(charge, t0):
    charge.enqueue(payload=CHARGE)
    [claimed] = take(t0, channel="work")
    outbox.ack(claimed, outbox.Success(charge(claimed)))
    assert (heard, outbox.wait(claimed.delivery_id).result) == ([CHARGE], RECEIPT)


def test_a_digest_has_typed_payloads(charge):
    charge.digest(lambda digest: heard.extend(row.payload for row in digest.deliveries))
    charge.enqueue(payload=CHARGE, digest_key="d")
    testing.drain(raise_errors=True)
    assert heard == [CHARGE]


def test_a_payload_of_another_type_is_refused_and_a_key_compares_values(charge):
    with pytest.raises(InvalidPayload, match="Channel 'work': payload"):
        charge.enqueue(payload=RECEIPT)
    first = charge.enqueue(payload=CHARGE, idempotency_key="k")
    assert charge.enqueue(payload=Charge(amount=Decimal("9.90")), idempotency_key="k") == first
    with pytest.raises(IdempotencyConflict):
        charge.enqueue(payload=Charge(amount=1), idempotency_key="k")
    assert Delivery.objects.count() == 1


def test_a_result_of_another_type_is_dead(charge):
    delivery = charge.enqueue(payload=CHARGE)
    with testing.fake_channel("work", "paid"):
        testing.drain()
    assert stored(delivery).status == "dead"
    assert "Channel 'work': result" in stored(delivery).error


def test_a_stored_payload_that_no_longer_fits_fails_its_attempt_and_is_kept(charge):
    delivery = charge.enqueue(payload=CHARGE)
    Delivery.objects.update(payload={"cents": 990})
    testing.drain()
    row = stored(delivery)
    assert (heard, row.status, row.payload) == ([], "pending", {"cents": 990})
    assert row.error.startswith("UndecodableValue: Channel 'work': payload")


def test_only_a_typed_channels_hints_must_resolve(declare):
    def plain(delivery: "Missing") -> "Missing": ...  # noqa: F821
    def typed(delivery: "outbox.ClaimedDelivery[Missing]"): ...  # noqa: F821

    declare(plain).enqueue(payload=1)
    with pytest.raises(TypeError, match=r"Channel 'typed': .*Missing"):
        declare(typed, name="typed").enqueue(payload=1)
    [problem] = [p for p in run_checks(tags=["django_actors"]) if p.id == "django_actors.E005"]
    assert problem.msg.startswith("Channel 'typed'")


def test_a_messages_report_takes_bound_arguments_of_any_name():
    heard.clear()
    reply_to = partial(partial(checkout.priced, report=None), report=RECEIPT.day)
    Clerk.ref("c").price.using(reply_to=reply_to).enqueue()
    testing.drain(raise_errors=True)
    assert heard == [({1: Decimal("9.90")}, RECEIPT.day, 3)]


@pytest.mark.parametrize(
    ("reply_to", "cause"),
    [
        (checkout.charged, "missing a required argument: 'order'"),
        (partial(checkout.charged, 7), "by keyword"),
        (partial(checkout.charged, order="7"), "argument order"),
        (partial(checkout.charged, order=7, extra=1), "unexpected argument 'extra'"),
        (partial(checkout.charged, order=7, report=None), "cannot be bound"),
        (partial(checkout.pay, order=7), "report: DeliveryReport"),
        (partial(print), "must be an operation"),
        (checkout.other, "could not read its report"),
    ],
)
def test_a_reply_to_that_could_not_run_is_refused(charge, reply_to, cause):
    with pytest.raises(InvalidPayload, match=cause):
        charge.enqueue(payload=CHARGE, reply_to=reply_to)
    assert not Delivery.objects.exists()


def test_the_hook_sees_what_is_bound(charge, actors_settings):
    actors_settings(AUTHORIZE_MESSAGE=lambda request: request.arguments == {"order": 7})
    charge.enqueue(payload=CHARGE, reply_to=partial(checkout.charged, order=7))
    with pytest.raises(Unauthorized):
        charge.enqueue(payload=CHARGE, reply_to=partial(checkout.charged, order=8))


@pytest.mark.parametrize(
    ("name", "others"), [("charged", {"order": 1}), ("aliased", {})], ids=["bound", "aliased"]
)
def test_no_caller_can_forge_a_report_though_a_test_can_as_the_system(charge, name, others):
    report = outbox.DeliveryReport(
        charge.enqueue(payload=CHARGE).delivery_id, outbox.DeliveryStatus.DEAD, None, "no", CHARGE
    )
    with pytest.raises(Unauthorized, match="internal"):
        getattr(checkout, name)(report, **others)
    assert not Message.objects.exists()
    getattr(Checkout.ref("t", authorization_context=SYSTEM), name)(report, **others)
    assert heard == [(report, 1) if others else report]
