"""The checks of `actors_doctor` that look for stored work which nothing will run.

Each public function is one check, and yields a `Problem` for each finding. A problem is a warning,
unless it is marked `unsound`, which makes the command fail.
"""

import shlex
from collections.abc import Iterator
from datetime import timedelta

from django_actors.carried import missing_carrier_reason
from django_actors.db import Database
from django_actors.db.inspection import Problem
from django_actors.deliveries.store import monitoring as delivery_store
from django_actors.deliveries.store import order_groups
from django_actors.mailbox.store import monitoring as message_store
from django_actors.models import Delivery
from django_actors.operating.migrate import outdated_instances
from django_actors.operating.status import COUNT_CAP, QueueFigures, cannot_run, in_words, status
from django_actors.operating.status.figures import SAMPLE_SIZE, total_of
from django_actors.registry import actor_types, channels

#: Due work with no live worker is a warning until it has waited this long, and then a failure. In
#: a shorter wait the worker may only be restarting, or cron may be about to start it with --burst.
ABANDONED_AFTER = timedelta(minutes=5)
#: The most order groups without a head that are examined on each channel.
MAX_HEADLESS_GROUPS = 20
_IMPORT_ADVICE = (
    "A worker knows only the actors that an installed app's actors.py defines or imports."
)


def missing_code(db: Database) -> Iterator[Problem]:
    """Report stored actors, messages and deliveries whose code this process or a worker lacks.

    These problems are only warnings, because another process or the next release may have the code.
    """
    found = status(db)
    for name in message_store.types_with_instances(db, actor_types):
        if name not in actor_types:
            yield Problem(
                f"Instances of the actor type {name!r} are stored, but no code here defines it.",
                f"{_IMPORT_ADVICE} If the class was renamed, give it actor_type = {name!r}. If it "
                "is gone for good, destroy the instances in the admin.",
            )
    for messages in found.unrunnable:
        advice = "" if messages.actor_type in actor_types else f" {_IMPORT_ADVICE}"
        yield Problem(
            f"{messages.count} message(s) for {messages.actor_type}.{messages.operation} cannot "
            f"run here: {messages.reason}.",
            "Run a worker that has that code, or cancel them in the admin. They hold back the "
            f"messages behind them.{advice}",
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
    for reason in cannot_run(db, found.channels):
        for cause in reason.causes:
            yield Problem(
                f"{cause.count} delivery(ies) on the channel {reason.channel!r} wait for a worker "
                f"that can run them: {cause}",
                "Mend that cause and restart the workers, or cancel them in the admin. They spend "
                "no attempts meanwhile.",
            )


def _without_digest_function(db: Database, channel: str) -> Iterator[Problem]:
    """Report deliveries with a digest key on a channel that cannot send digests."""
    if channels[channel].send_digest:
        return
    if count := delivery_store.count_pending_for_digests(db, channel, COUNT_CAP):
        yield Problem(
            f"{total_of([count], COUNT_CAP)} delivery(ies) on the channel {channel!r} have a "
            "digest_key, but no code here gives that channel a digest function. They stay pending "
            "until a worker has one, or they expire.",
            "Register one with the channel's .digest decorator, or cancel them in the admin.",
        )


def _lacking_carrier(db: Database, channel: str) -> str | None:
    """Return the reason if a channel's deliveries need a carrier that this process lacks.

    A carrier restores part of the sender's context, such as its tenant, around a send.
    """
    found = delivery_store.sample_isolated_by(db, channel, SAMPLE_SIZE)
    return next(filter(None, map(missing_carrier_reason, found)), None)


def state_without_migration(db: Database) -> Iterator[Problem]:
    """Report actor types that have state of an older version, but no `migrate_state()`."""
    for actor_type in actor_types.values():
        if actor_type.lacks_migration and outdated_instances(db, actor_type).exists():
            yield Problem(
                f"{actor_type.name} has stored state from before state_version "
                f"{actor_type.cls.state_version}, but no migrate_state(), so every turn of those "
                "actors fails.",
                "Define migrate_state(), and try it with: manage.py actors_migrate --dry-run",
                unsound=True,
            )


def unserved(db: Database) -> Iterator[Problem]:
    """Report paused channels, and due work that no live worker takes. A stopping one takes none."""
    found = status(db)
    for queue in found.actor_types:
        if not any(queue.name in worker.actor_types for worker in found.active_workers):
            yield from _without_worker(queue, "message(s) for")
    for channel in found.channels:
        if channel.paused_at:
            yield Problem(
                f"The channel {channel.name!r} is paused, with {channel.backlog} due.",
                f"When it may send again, run: manage.py actors_resume {shlex.quote(channel.name)}",
            )
        elif not any(channel.name in worker.channels for worker in found.active_workers):
            yield from _without_worker(channel, "delivery(ies) on")


def stalled_order_keys(db: Database) -> Iterator[Problem]:
    """Report order groups whose deliveries will never be sent.

    An order group is the unfinished deliveries of one channel and order key. Only its head may be
    sent, and finishing the head unblocks the next delivery. A group whose head was deleted or
    changed by hand stays blocked.
    """
    rows = Delivery.objects.on(db).values_list("delivery_id", "order_key")
    names = delivery_store.channels_with_unfinished_deliveries(db, channels)
    blocked = delivery_store.count_blocked_by_order_group(db, names, COUNT_CAP)
    for channel, groups in blocked.items():
        fronts = order_groups.fronts(db, groups)
        headless = [group for group, (head_id, _next_id) in fronts.items() if not head_id]
        firsts = [
            delivery_store.first_id_if_stalled(db, channel, group, COUNT_CAP)
            for group in headless[:MAX_HEADLESS_GROUPS]
        ]
        for delivery_id, key in rows.filter(pk__in=filter(None, firsts)).order_by("pk"):
            yield Problem(
                f"Deliveries with the order key {key!r} on the channel {channel!r} are held, but "
                f"none is ahead of them, so none will be sent. The first is {delivery_id}.",
                "Enqueue another delivery with that channel and order key, which sets the first "
                "going. Never delete or update an unfinished delivery by hand: cancel it.",
                unsound=True,
            )


def _without_worker(queue: QueueFigures, what: str) -> Iterator[Problem]:
    """Report the backlog, if any, of an actor type or a channel that no worker serves."""
    if queue.oldest_wait is not None:
        yield Problem(
            f"{queue.backlog} {what} {queue.name!r} are due, the oldest for "
            f"{in_words(queue.oldest_wait)}, and no live worker takes them.",
            "Run `manage.py actors_worker` as a service, with no --only, --channel or "
            "--exclude-channel that leaves them out. A worker that is stopping takes nothing new.",
            unsound=queue.oldest_wait > ABANDONED_AFTER,
        )
