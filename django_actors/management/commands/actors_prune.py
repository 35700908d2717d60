"""`manage.py actors_prune`: delete old finished work, and destroy idle actors.

Workers do the same in the background. `operating/prune.py` and `operating/expiry.py` do the work.
"""

from collections import Counter
from typing import Any

from django.core.management.base import CommandParser

from django_actors.db import database
from django_actors.management.command import ActorsCommand, duration
from django_actors.models import Delivery, Message
from django_actors.models.key_hash import KeyHash
from django_actors.operating.expiry import idle_actors
from django_actors.operating.prune import expired_rows
from django_actors.registry import actor_types
from django_actors.timing import clock


class Command(ActorsCommand):
    help = "Delete finished messages and deliveries that are past their retention, and idle actors."
    action = "prune"
    runs_on_all_databases = True

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--older-than",
            type=duration,
            metavar="AGE",
            help="such as 7d or 36h, in place of the retention settings",
        )
        parser.add_argument(
            "--include-dead", action="store_true", help="apply --older-than to dead rows too"
        )
        parser.add_argument("--dry-run", action="store_true", help="count, and delete nothing")

    def run(self, **options: Any) -> None:
        age = options["older_than"]
        if age is not None:
            age = clock.duration(age, "--older-than")
        db, dry_run = database(), options["dry_run"]

        expired = expired_rows(db, age, include_dead=options["include_dead"])
        counts = Counter[type]()
        for group in expired:
            counts[group.model] += group.rows().count() if dry_run else sum(group.delete())
        verb = "Would delete" if dry_run else "Deleted"
        self.stdout.write(
            f"{verb} {counts[Message]:,} message(s) and {counts[Delivery]:,} delivery(ies)."
        )
        if counts[KeyHash]:
            self.stdout.write(f"{verb} {counts[KeyHash]:,} key hash(es) past KEY_RETENTION.")

        # Expiry comes second, because an actor does not expire while it has a stored message.
        verb = "Would destroy" if dry_run else "Destroyed"
        for actors in idle_actors(db, sorted(actor_types)):
            count = actors.count(expired) if dry_run else sum(actors.destroy())
            if count:
                self.stdout.write(
                    f"{verb} {count:,} idle actor(s) of the type {actors.actor_type.name}."
                )
