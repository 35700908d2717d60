"""What the `demo` and `serve` commands both start from."""

from decimal import Decimal

from django.contrib.auth.models import User

PRICE = Decimal("25.00")
ORGANISER = "organiser@example.com"


def user_called(name: str) -> User:
    return User.objects.get_or_create(username=name, defaults={"email": f"{name}@example.com"})[0]
