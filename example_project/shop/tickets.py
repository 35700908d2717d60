"""A paid order's ticket: an SVG image with the seat, a barcode and a pattern of its own.

Tickets are files in the storage "tickets", which has no public URL. `views.ticket` gives each one
to its buyer.
"""

import textwrap
from base64 import b64encode
from collections.abc import Iterator

from django.conf import settings
from django.template.loader import render_to_string
from django.utils.crypto import salted_hmac

from shop.artwork import guilloche
from shop.models import Order

#: The barcode is Interleaved 2 of 5. Each digit is five widths, of which two are wide.
_WIDTHS = "11331", "31113", "13113", "33111", "11313", "31311", "13311", "11133", "31131", "13131"


def number_of(order: Order) -> str:
    """Return the twelve digits that the door checks. Without `SECRET_KEY`, nobody can make them."""
    signed = f"{order.pk} {order.created_at.timestamp()}"
    digest = salted_hmac("shop.tickets", signed, algorithm="sha256").digest()
    return f"{int.from_bytes(digest) % 10**12:012}"


def file_name(order: Order) -> str:
    return f"{order.pk}-{number_of(order)}.svg"


def render(order: Order, title: str) -> bytes:
    """Return the ticket's image, which is the same each time."""
    number = number_of(order)
    # XML cannot hold control characters, and SVG does not wrap text.
    printable = "".join(char if char.isprintable() else " " for char in title)
    context = {
        "order": order,
        "title_lines": textwrap.wrap(printable, 18, max_lines=3, placeholder="…"),
        "number": " ".join(textwrap.wrap(number, 4)),
        "bars": list(_bars(number)),
        "artwork": b64encode(guilloche(number, settings.TICKET_RESOLUTION)).decode(),
    }
    return render_to_string("shop/ticket.svg", context).encode()


def _bars(number: str) -> Iterator[tuple[int, int]]:
    """Yield each bar's position and width. Of two digits, one is the bars and one the gaps."""
    bars = "11" + "".join(_WIDTHS[int(digit)] for digit in number[::2]) + "31"
    gaps = "11" + "".join(_WIDTHS[int(digit)] for digit in number[1::2]) + "10"
    position = 0
    for bar, gap in zip(map(int, bars), map(int, gaps), strict=True):
        yield position, bar
        position += bar + gap
