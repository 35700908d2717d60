"""The shop's mail. Each is a row in the outbox, so a turn that rolls back sends nothing."""

from collections.abc import Iterable
from datetime import date, timedelta
from decimal import Decimal

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.urls import reverse

from django_actors import outbox
from django_actors.exceptions import Rejected
from shop.models import Order

DIGEST_DELAY = timedelta(hours=1)


def address_of(buyer: int) -> str:
    """Checked before the charge, since a bad address would fail the turn that records it."""
    email = User.objects.get(pk=buyer).email
    try:
        validate_email(email)
    except ValidationError:
        raise Rejected("no_email", "Add a valid email address for your receipt first.") from None
    return email


def on_sale(organiser: str, title: str, seats: int) -> None:
    _send(organiser, f"{title} is on sale", f"There are {seats} seats.")


def receipt(title: str, order: Order) -> None:
    body = (
        f"Seat {order.seat} is yours.\nWe charged {order.amount} EUR for {order}.\n"
        f"Log in to see your ticket: {settings.SHOP_URL}{reverse('ticket', args=[order.pk])}"
    )
    _send(order.email, f"Your ticket for {title}", body)


def sale(organiser: str, title: str, order: Order) -> None:
    """Sales within an hour of the first reach the organiser as one mail."""
    outbox.enqueue(
        "email",
        recipient=organiser,
        payload={"subject": f"{title}: {order.seat} sold", "body": f"{order.amount} EUR, {order}."},
        digest_key=order.show,
        run_after=DIGEST_DELAY,
    )


def unknown_charge(organiser: str, title: str, order: Order, report: outbox.DeliveryReport) -> None:
    body = (
        f"The card for {order} may or may not have been charged: {report.error}\n"
        f"Seat {order.seat} stays off sale. Asking the provider again cannot charge twice:\n\n"
        f"    manage.py actors_retry {report.delivery_id}"
    )
    _send(organiser, f"{title}: check the payment for seat {order.seat}", body)


def missing_ticket(organiser: str, title: str, order: Order, report: outbox.DeliveryReport) -> None:
    body = (
        f"The ticket for {order}, which is paid, could not be rendered: {report.error}\n"
        f"To try again:\n\n    manage.py actors_retry {report.delivery_id}"
    )
    _send(organiser, f"{title}: no ticket for seat {order.seat}", body)


def morning_report(organiser: str, title: str, sold: int, seats: int, takings: Decimal) -> None:
    _send(organiser, f"{title}: morning report", f"{sold} of {seats} seats sold, {takings} EUR.")


def takings(bookkeeper: str, day: date, shows: Iterable[tuple[str, int, Decimal]]) -> None:
    """A task may run twice, so the day is the mail's key."""
    body = "\n".join(f"{show}: {sold} sold, {amount:.2f} EUR" for show, sold, amount in shows)
    payload = {"subject": f"Takings of {day}", "body": body}
    outbox.enqueue("email", recipient=bookkeeper, payload=payload, idempotency_key=f"takings {day}")


def _send(recipient: str, subject: str, body: str) -> None:
    outbox.enqueue("email", recipient=recipient, payload={"subject": subject, "body": body})
