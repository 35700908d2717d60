"""What a show keeps about a seat, and what a buyer may see of it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

Stage = Literal["held", "paying", "sold"]
TicketState = Literal["rendering", "ready", "delayed"]


@dataclass
class Booking:
    buyer: int
    held_until: datetime
    stage: Stage = "held"
    #: None until the seat is sold.
    ticket: TicketState | None = None


@dataclass(frozen=True)
class SeatView:
    status: Literal["free", "taken"] | Stage
    held_until: datetime | None = None


@dataclass(frozen=True)
class OrderView:
    id: int
    seat: str
    status: str
    #: None unless the order is paid.
    ticket: TicketState | None


@dataclass(frozen=True)
class Overview:
    """All that a buyer's page shows."""

    seats: dict[str, SeatView]
    #: Of the buyer's hold. Seconds and not a time, since the buyer's clock may be wrong.
    seconds_left: float
    #: Newest first.
    orders: list[OrderView]


def seen_by(buyer: int, booking: Booking | None) -> SeatView:
    """Other people's seats are only "taken"."""
    if booking is None:
        return SeatView("free")
    if booking.buyer != buyer:
        return SeatView("taken")
    return SeatView(booking.stage, booking.held_until if booking.stage == "held" else None)
