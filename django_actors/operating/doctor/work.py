"""Stored work that nothing will run."""

import shlex
from collections.abc import Iterator
from datetime import timedelta

from django_actors.carried import lacking
from django_actors.db import Database
from django_actors.db.inspection import Problem
from django_actors.deliveries.store import blocked, counts, order_groups
from django_actors.deliveries.store.queues import DeliveryQueue
from django_actors.mailbox.store import counts as message_counts
from django_actors.models import Delivery
from django_actors.operating.migrate import behind
from django_actors.operating.status import CAP, Queue, in_words, status
from django_actors.operating.status.figures import total_of
from django_actors.operating.status.stranded import SAMPLE
from django_actors.registry import actor_types, channels

#: Until then, a worker may only be restarting, or be one that cron starts with --burst.
ABANDONED_AFTER = timedelta(minutes=5)
#: For each channel, how many order keys without a leader are looked into.
MOST_STALLED = 20
_IMPORT_IT = "A worker knows only the actors that an installed app's actors.py defines or imports."


def missing_code(db: Database) -> Iterator[Problem]:
    """Only warnings: another process, or the next release, may have the code."""
    found = status(db)
    for name in message_counts.instance_types(db, actor_types):
        if name not in actor_types:
            yield Problem(
                f"Instances of the actor type {name!r} are stored, but no code here defines it.",
                f"{_IMPORT_IT} If the class was renamed, give it actor_type = {name!r}. If it is "
                "gone for good, destroy the instances in the admin.",
            )
    for stranded in found.unrunnable:
        yield Problem(
            f"{stranded.count} message(s) for {stranded.actor_type}.{stranded.operation} cannot "
            f"run here: {stranded.reason}.",
            "Run a worker that has that code, or cancel them in the admin. They hold back the "
            f"mail behind them.{f' {_IMPORT_IT}' * (stranded.actor_type not in actor_types)}",
        )
    for channel in found.channels:
        unfinished = channel.backlog + channel.scheduled + channel.in_flight
        if unfinished and not channel.defined:
            yield Problem(
                f"{unfinished} delivery(ies) are on the channel {channel.name!r}, which no code "
                "here defines.",
                "Register it with @outbox.channel in an installed app's actors.py, or cancel them "
                "in the admin.",
            )
        if unfinished and channel.defined:
            yield from _without_digest_function(db, channel.name)
        if unfinished and (why := _lacking_carrier(db, channel.name)):
            yield Problem(
                f"Deliveries on the channel {channel.name!r} cannot be sent here: {why}.",
                "Run a worker that has that carrier, or cancel them in the admin.",
            )


def _without_digest_function(db: Database, channel: str) -> Iterator[Problem]:
    if channels[channel].send_digest:
        return
    [(count,)] = db.rows(*DeliveryQueue(channel, True).rows("pending").count(CAP))
    if count:
        yield Problem(
            f"{total_of([count], CAP)} delivery(ies) on the channel {channel!r} have a digest_key, "
            "but no code here gives that channel a digest function. They stay pending until a "
            "worker has one, or they expire.",
            "Register one with the channel's .digest decorator, or cancel them in the admin.",
        )


def _lacking_carrier(db: Database, channel: str) -> str | None:
    lanes = [DeliveryQueue(channel, digested).rows("pending") for digested in (False, True)]
    found = {value for rows in lanes for (value,) in db.rows(*rows.select("isolated_by", SAMPLE))}
    return next(filter(None, map(lacking, found)), None)


def state_without_migration(db: Database) -> Iterator[Problem]:
    for kind in actor_types.values():
        if kind.lacks_migration and behind(db, kind).exists():
            yield Problem(
                f"{kind.name} has stored state from before state_version {kind.cls.state_version}, "
                "but no migrate_state(), so every turn of those actors fails.",
                "Define migrate_state(), and try it with: manage.py actors_migrate --dry-run",
                unsound=True,
            )


def unserved(db: Database) -> Iterator[Problem]:
    found = status(db)
    for queue in found.actor_types:
        if not any(queue.name in worker.actor_types for worker in found.workers):
            yield from _without_worker(queue, "message(s) for")
    for channel in found.channels:
        if channel.paused_at:
            yield Problem(
                f"The channel {channel.name!r} is paused, with {channel.backlog} due.",
                f"When it may send again, run: manage.py actors_resume {shlex.quote(channel.name)}",
            )
        elif not any(channel.name in worker.channels for worker in found.workers):
            yield from _without_worker(channel, "delivery(ies) on")


def stalled_order_keys(db: Database) -> Iterator[Problem]:
    rows = Delivery.objects.on(db).values_list("delivery_id", "order_key")
    for channel, held in blocked.held(db, counts.delivery_channels(db, channels), CAP).items():
        leaderless = [n for n, front in order_groups.fronts(db, held).items() if not front.leader]
        firsts = [blocked.first_if_stalled(db, channel, n, CAP) for n in leaderless[:MOST_STALLED]]
        for delivery_id, key in rows.filter(pk__in=filter(None, firsts)).order_by("pk"):
            yield Problem(
                f"Deliveries with the order key {key!r} on the channel {channel!r} are held, but "
                f"none is ahead of them, so none will be sent. The first is {delivery_id}.",
                "Enqueue another delivery with that channel and order key, which sets the first "
                "going. Never delete or update an unfinished delivery by hand: cancel it.",
                unsound=True,
            )


def _without_worker(queue: Queue, what: str) -> Iterator[Problem]:
    if queue.oldest_wait is not None:
        yield Problem(
            f"{queue.backlog} {what} {queue.name!r} are due, the oldest for "
            f"{in_words(queue.oldest_wait)}, and no live worker takes them.",
            "Run `manage.py actors_worker` under a supervisor, with no --only or --channel that "
            "leaves them out.",
            unsound=queue.oldest_wait > ABANDONED_AFTER,
        )
