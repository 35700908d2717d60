"""Work that spans all shows, and so belongs to no actor."""

from datetime import timedelta
from typing import TYPE_CHECKING

import django
from django.db.models import Count, Sum
from django.utils import timezone

from shop import mail
from shop.models import Order

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task


@task
def close_the_books(bookkeeper: str) -> None:
    """Mail the takings of yesterday's orders, for each show."""
    day = timezone.localdate() - timedelta(days=1)
    paid = Order.objects.filter(status=Order.Status.PAID, created_at__date=day)
    shows = paid.values_list("show").annotate(Count("pk"), Sum("amount")).order_by("show")
    if shows:
        mail.takings(bookkeeper, day, shows)
