"""Stands in for a payment provider's client library. No money moves."""

from decimal import Decimal

from payments.models import Charge

GOOD_CARD = "tok_good"
DECLINED_CARD = "tok_declined"


def charge(*, card: str, amount: Decimal, reference: str, idempotency_key: str) -> Charge:
    """Charge a card token. A key that was seen before gets its first answer again."""
    details = {"reference": reference, "amount": amount, "paid": card == GOOD_CARD}
    return Charge.objects.get_or_create(idempotency_key=idempotency_key, defaults=details)[0]
