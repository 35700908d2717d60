"""What the management commands share."""

from __future__ import annotations

import argparse
from datetime import timedelta
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from django_actors import clock
from django_actors.authorization import SHELL, authorize_administration
from django_actors.db import database
from django_actors.exceptions import ActorError, InvalidPayload
from django_actors.services.schema import unapplied_migrations


class ActorsCommand(BaseCommand):
    #: What the administration hook is asked.
    action: str
    needs_tables = True

    def run(self, **options: Any) -> None:
        raise NotImplementedError

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            authorize_administration(self.action, SHELL)
            if self.needs_tables and database().retrying(unapplied_migrations):
                raise CommandError(
                    "django_actors has migrations that are not applied to the database "
                    f"{database().alias!r}. Run `manage.py migrate` first."
                )
            self.run(**options)
        except ActorError as error:
            raise CommandError(printable(error)) from error


def printable(value: object) -> str:
    """Users' text, with anything that a terminal would act on written as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def duration(text: str) -> timedelta:
    try:
        return clock.duration(text, repr(text))
    except InvalidPayload as error:
        raise argparse.ArgumentTypeError(str(error)) from None
