from django.db import models


class Charge(models.Model):
    """A line in the provider's own books. A real provider keeps these far from your database."""

    idempotency_key = models.CharField(max_length=255, unique=True)
    reference = models.CharField(max_length=255)
    amount = models.DecimalField(max_digits=8, decimal_places=2)
    paid = models.BooleanField()

    def __str__(self) -> str:
        return f"{self.amount} for {self.reference}"
