"""What the `demo` and `serve` commands both start from."""

import sys
from decimal import Decimal

from django.conf import settings
from django.contrib.auth.models import User

PRICE = Decimal("25.00")
ORGANISER = "organiser@example.com"
#: The start of a command line. `call_command("actors_worker")` would start no child processes.
MANAGE = sys.executable, str(settings.BASE_DIR / "manage.py")


def user_called(name: str) -> User:
    return User.objects.get_or_create(username=name, defaults={"email": f"{name}@example.com"})[0]
