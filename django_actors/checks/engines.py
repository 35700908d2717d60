"""Checks that need a connection. `migrate` and `check --database` run them."""

from collections.abc import Sequence
from typing import Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from django_actors.conf import settings
from django_actors.db import database
from django_actors.operating.schema import engine_messages
from django_actors.routing import served


@checks.register(checks.Tags.database)
def check_engines(
    databases: Sequence[str] | None = None, **kwargs: Any
) -> list[checks.CheckMessage]:
    if not databases:
        return []
    try:
        ours = [database(alias) for alias in settings.DATABASES or served() if alias in databases]
    except (ImproperlyConfigured, AttributeError):
        # Named by the checks of the settings.
        return []
    return [message for db in ours for message in engine_messages(db)]
