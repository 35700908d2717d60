from django.conf import settings
from django.db import models


class Order(models.Model):
    """One attempt to pay for a seat. Only the show's turns write it, so it commits with them."""

    class Status(models.TextChoices):
        PAYING = "paying"
        PAID = "paid"
        UNPAID = "unpaid"
        UNKNOWN = "unknown"

    show = models.CharField(max_length=255, db_index=True)
    seat = models.CharField(max_length=16)
    buyer = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT)
    email = models.EmailField()
    amount = models.DecimalField(max_digits=8, decimal_places=2)
    status = models.CharField(max_length=16, choices=Status, default=Status.PAYING)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"order {self.pk}"
