"""What the management commands share."""

import argparse
from datetime import timedelta
from difflib import get_close_matches
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from django_actors.authorization import SHELL, authorize_administration
from django_actors.db import database
from django_actors.exceptions import ActorError, InvalidPayload
from django_actors.operating.schema import unapplied_migrations
from django_actors.registry import ActorType, actor_types
from django_actors.timing import clock


class ActorsCommand(BaseCommand):
    #: What the administration hook is asked. None if that depends on the arguments.
    action: str | None = None
    needs_tables = True

    def run(self, **options: Any) -> None:
        raise NotImplementedError

    def authorize(self, action: str) -> None:
        authorize_administration(action, SHELL)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            if self.action:
                self.authorize(self.action)
            if self.needs_tables and (db := database()).retrying(lambda: unapplied_migrations(db)):
                raise CommandError(
                    "django_actors has migrations that are not applied to the database "
                    f"{db.alias!r}. Run `manage.py migrate` first."
                )
            self.run(**options)
        except ActorError as error:
            raise CommandError(printable(error)) from error


def printable(value: object) -> str:
    """Users' text, with anything that a terminal would act on written as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def actor_type_named(name: str) -> ActorType:
    name = name.strip()
    alike = [known for known in actor_types if known.lower() == name.lower()]
    if name in actor_types or len(alike) == 1:
        return actor_types[name if name in actor_types else alike[0]]
    raise CommandError(no_actor_type(name))


def no_actor_type(name: str) -> str:
    by_lower_case = {known.lower(): known for known in actor_types}
    close = get_close_matches(name.lower(), by_lower_case, n=1)
    advice = f" Did you mean {by_lower_case[close[0]]}?" if close else ""
    return f"There is no actor type {name!r} here.{advice}"


def duration(text: str) -> timedelta:
    try:
        return clock.duration(text, repr(text))
    except InvalidPayload as error:
        raise argparse.ArgumentTypeError(str(error)) from None
