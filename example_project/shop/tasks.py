"""Work that does not belong in a show's turn: it takes too long, or spans all shows."""

import os
from datetime import timedelta
from typing import TYPE_CHECKING

import django
from django.core.files.base import ContentFile
from django.core.files.storage import storages
from django.db.models import Count, Sum
from django.utils import timezone

from shop import mail, tickets
from shop.models import Order

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task


@task(queue_name="tickets")
def render_ticket(order_id: int, title: str) -> dict[str, object]:
    """Draw and store an order's ticket. The result, which the admin shows, says who drew it."""
    order = Order.objects.get(pk=order_id)
    image = tickets.render(order, title)
    storages["tickets"].save(tickets.file_name(order), ContentFile(image))
    return {"bytes": len(image), "process": os.getpid()}


@task
def close_the_books(bookkeeper: str) -> None:
    """Mail the takings of yesterday's orders, for each show."""
    day = timezone.localdate() - timedelta(days=1)
    paid = Order.objects.filter(status=Order.Status.PAID, created_at__date=day)
    shows = paid.values_list("show").annotate(Count("pk"), Sum("amount")).order_by("show")
    if shows:
        mail.takings(bookkeeper, day, shows)
