"""A show sells its seats one turn at a time, so no two buyers can get the same one."""

from datetime import timedelta
from decimal import Decimal
from functools import partial

from django.conf import settings
from django.utils import timezone

from django_actors import Actor, operation, outbox, query, schedule, tasks
from django_actors.exceptions import Rejected
from payments import provider
from shop import mail
from shop.models import Order
from shop.seats import Booking, OrderView, Overview, SeatView, seen_by
from shop.tasks import close_the_books, render_ticket

HOLD_TIME = timedelta(minutes=10)
ORDERS_LISTED = 20
BOOKKEEPER = "books@example.com"

schedule(close_the_books, name="close-the-books", cron="0 4 * * *")(BOOKKEEPER)


@outbox.channel("charge", max_attempts=8)
def charge(delivery: outbox.ClaimedDelivery) -> dict[str, bool]:
    """This may run twice, so the provider gets the delivery's id. A decline is a result."""
    answer = provider.charge(
        card=delivery.payload["card"],
        amount=Decimal(delivery.payload["amount"]),
        reference=f"order {delivery.payload['order']}",
        idempotency_key=str(delivery.delivery_id),
    )
    return {"paid": answer.paid}


class Show(Actor):
    title: str = ""
    organiser: str = ""
    price: Decimal = Decimal(0)
    hold_time: timedelta = HOLD_TIME
    seats: dict[str, Booking | None] = {}

    @operation(internal=True)
    def open(
        self,
        title: str,
        organiser: str,
        seats: list[str],
        price: Decimal,
        hold_time: timedelta = HOLD_TIME,
    ) -> None:
        if self.seats:
            raise Rejected("already_open", "This show is already on sale.")
        self.title, self.organiser, self.price, self.hold_time = title, organiser, price, hold_time
        self.seats = dict.fromkeys(seats)
        # A title or address that cannot be mailed fails here, and not after a card is charged.
        mail.on_sale(organiser, title, len(self.seats))
        self.remind(self.morning_report, cron="0 7 * * *", timezone=settings.TIME_ZONE)()

    @query
    def seat_map(self, buyer: int) -> dict[str, SeatView]:
        return {seat: seen_by(buyer, booking) for seat, booking in self.seats.items()}

    @query(live=True)
    def overview(self, buyer: int) -> Overview:
        """The page follows this. Orders change only in this show's turns, so they are live too."""
        seats, now = self.seat_map(buyer), timezone.now()
        ends = next((seat.held_until for seat in seats.values() if seat.held_until), now)
        orders = Order.objects.filter(show=self.actor_id, buyer=buyer).order_by("-pk")
        listed = [self._view_of(order) for order in orders[:ORDERS_LISTED]]
        return Overview(seats, (ends - now).total_seconds(), listed)

    @operation
    def hold(self, buyer: int, seat: str) -> SeatView:
        """Keep a seat for the buyer, in place of any other. Asking again does not add time."""
        if seat not in self.seats:
            raise Rejected("no_such_seat", "This show has no such seat.")
        booking = self.seats[seat]
        if booking is None:
            self._give_up_hold(buyer)
            booking = self.seats[seat] = Booking(buyer, timezone.now() + self.hold_time)
            self._release_when_due(seat, booking)
        elif booking.buyer != buyer:
            raise Rejected("seat_taken", f"Seat {seat} is taken.")
        return seen_by(buyer, booking)

    @operation
    def checkout(self, buyer: int, seat: str, card: str) -> int:
        """Start paying, and give the order's id. `card` is the provider's token, never a number."""
        booking = self.seats.get(seat)
        if booking is None or booking.buyer != buyer:
            raise Rejected("not_held", "You do not hold this seat.")
        if booking.stage != "held":
            raise Rejected("already_ordered", f"You have already ordered seat {seat}.")
        if booking.held_until <= timezone.now():
            raise Rejected("not_held", "Your hold has run out.")
        email = mail.address_of(buyer)
        booking.stage = "paying"
        self.cancel_reminder(f"hold:{seat}")
        order = Order.objects.create(
            show=self.actor_id, seat=seat, buyer_id=buyer, email=email, amount=self.price
        )
        payload = {"order": order.pk, "card": card, "amount": str(order.amount)}
        outbox.enqueue("charge", payload=payload, reply_to=self.charged)
        return order.pk

    @operation
    def charged(self, report: outbox.DeliveryReport) -> None:
        order = Order.objects.get(pk=report.payload["order"])
        booking = self.seats[order.seat]
        assert booking is not None, "A seat is never released while it is being paid for."
        if report.status == outbox.DeliveryStatus.DEAD:
            # The money may have moved, so the seat is neither sold nor freed. Retrying the
            # delivery brings another report.
            order.status = Order.Status.UNKNOWN
            mail.unknown_charge(self.organiser, self.title, order, report)
        elif report.status == outbox.DeliveryStatus.SUCCESS and report.result["paid"]:
            order.status, booking.stage = Order.Status.PAID, "sold"
            # Drawing it here would hold up every other buyer. The task commits with the sale.
            booking.ticket = "rendering"
            reply_to = partial(self.rendered, order_id=order.pk)
            tasks.using(render_ticket, reply_to=reply_to).enqueue(order.pk, self.title)
            mail.receipt(self.title, order)
            mail.sale(self.organiser, self.title, order)
        else:
            # Declined, or cancelled unsent. What is left of the hold is there for another card.
            order.status, booking.stage = Order.Status.UNPAID, "held"
            self._release_when_due(order.seat, booking)
        order.save(update_fields=["status"])

    @operation
    def rendered(self, report: outbox.DeliveryReport, order_id: int) -> None:
        """Note how a ticket's task ended. The buyer's page follows this show, and so learns too."""
        order = Order.objects.get(pk=order_id)
        booking = self.seats[order.seat]
        assert booking is not None, "A sold seat is never released."
        booking.ticket = "ready" if report.status == outbox.DeliveryStatus.SUCCESS else "delayed"
        if report.status == outbox.DeliveryStatus.DEAD:
            mail.missing_ticket(self.organiser, self.title, order, report)

    @operation(internal=True)
    def release(self, seat: str) -> None:
        # No check is needed: whatever else ends a hold cancels this, and then it never runs.
        self.seats[seat] = None

    @operation(internal=True)
    def morning_report(self) -> None:
        sold = sum(1 for booking in self.seats.values() if booking and booking.stage == "sold")
        mail.morning_report(self.organiser, self.title, sold, len(self.seats), sold * self.price)

    def _view_of(self, order: Order) -> OrderView:
        booking = self.seats[order.seat] if order.status == Order.Status.PAID else None
        return OrderView(order.pk, order.seat, order.status, booking.ticket if booking else None)

    def _give_up_hold(self, buyer: int) -> None:
        for seat, seen in self.seat_map(buyer).items():
            if seen.status == "paying":
                # A decline would make it a second hold.
                raise Rejected("still_paying", f"Your payment for seat {seat} is not settled yet.")
            if seen.status == "held":
                self.seats[seat] = None
                self.cancel_reminder(f"hold:{seat}")

    def _release_when_due(self, seat: str, booking: Booking) -> None:
        self.remind(self.release, name=f"hold:{seat}", at=booking.held_until)(seat)
