"""`manage.py actors_pause`: stop all workers from sending a channel's deliveries."""

from typing import Any

from django.core.management.base import CommandParser

from django_actors.db import database
from django_actors.deliveries.lifecycle import pause_channel
from django_actors.management.command import ActorsCommand
from django_actors.operating.status import channel_named


class Command(ActorsCommand):
    help = "Stop workers from sending on a channel. Its deliveries wait, and none is lost."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("channel", metavar="CHANNEL")

    def run(self, **options: Any) -> None:
        name = channel_named(database(), options["channel"])
        self.authorize("pause_channel", arguments={"channel": name})
        if pause_channel(database(), name):
            self.stdout.write(f"Paused {name}. Sends that are under way will finish.")
        else:
            self.stdout.write(f"{name} was already paused.")
