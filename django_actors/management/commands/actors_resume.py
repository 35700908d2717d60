"""`manage.py actors_resume`: undo `actors_pause` for a channel."""

from typing import Any

from django.core.management.base import CommandParser

from django_actors.db import database
from django_actors.deliveries.lifecycle import resume_channel
from django_actors.management.command import ActorsCommand
from django_actors.operating.status import channel_named


class Command(ActorsCommand):
    help = "Let workers send on a paused channel again."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("channel", metavar="CHANNEL")

    def run(self, **options: Any) -> None:
        name = channel_named(database(), options["channel"])
        self.authorize("resume_channel", arguments={"channel": name})
        self.stdout.write(
            f"Resumed {name}." if resume_channel(database(), name) else f"{name} was not paused."
        )
