"""Backlog and oldest wait, for each actor type and each channel."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from django_actors.db import Database, ranges
from django_actors.db.fields import read_time
from django_actors.db.statements import Statement
from django_actors.deliveries.store import counts
from django_actors.deliveries.store.queues import Due
from django_actors.mailbox.store import counts as message_counts
from django_actors.models import PausedChannel
from django_actors.operating.status import stages
from django_actors.operating.status.figures import (
    ChannelQueue,
    Count,
    Queue,
    total_of,
)
from django_actors.operating.status.stages import Stages
from django_actors.registry import actor_types, channels, get_channel

#: The stage that each figure counts.
_OF_ANY_QUEUE = {"backlog": "backlog", "scheduled": "not_due", "retrying": "retrying"}
_OF_A_CHANNEL = {**_OF_ANY_QUEUE, "in_flight": "claimed"}

#: For each of a queue's figures, the queries whose answers make it up.
_Questions = Mapping[str, list[Statement]]


def actor_queues(db: Database, now: datetime, cap: int) -> tuple[Queue, ...]:
    def figures(name: str) -> _Questions:
        return _questions(stages.of_actor_type(name, now), _OF_ANY_QUEUE, "queued_at", cap)

    dead = message_counts.dead_by_actor_type(db, cap)
    names = message_counts.message_types(db, {*actor_types, *dead})
    return tuple(
        Queue(
            name,
            name in actor_types,
            oldest_wait=wait,
            dead=total_of([dead.get(name, 0)], cap),
            **found,
        )
        for name, wait, found in _ask(db, {name: figures(name) for name in names}, now, cap)
    )


def channel_queues(
    db: Database, now: datetime, claim_time: datetime, cap: int
) -> tuple[ChannelQueue, ...]:
    def figures(name: str) -> _Questions:
        found = stages.of_channel(name, Due(db, now, claim_time))
        return _questions(found, _OF_A_CHANNEL, "next_attempt_at", cap)

    paused = dict(PausedChannel.objects.on(db).values_list("channel", "paused_at"))
    dead = counts.dead_by_channel(db, cap)
    names = counts.delivery_channels(db, {*channels, *paused, *dead})
    return tuple(
        ChannelQueue(
            name,
            name in channels,
            oldest_wait=wait,
            dead=total_of([dead.get(name, 0)], cap),
            paused_at=paused.get(name),
            **found,
        )
        for name, wait, found in _ask(db, {name: figures(name) for name in names}, now, cap)
    )


def _questions(found: Stages, figures: Mapping[str, str], since: str, cap: int) -> _Questions:
    counted = {name: [each.count(cap) for each in found[stage]] for name, stage in figures.items()}
    return counted | {"since": [each.rows.select(since) for each in found["backlog"]]}


def _ask(
    db: Database, questions: Mapping[str, _Questions], now: datetime, cap: int
) -> Iterator[tuple[str, timedelta | None, dict[str, Count]]]:
    flat = {
        (name, figure, number): query
        for name, figures in questions.items()
        for figure, queries in figures.items()
        for number, query in enumerate(queries)
    }
    found = ranges.values(db, flat)
    for name, figures in questions.items():
        answers = {f: [found[name, f, n] for n in range(len(q))] for f, q in figures.items()}
        since = min(map(read_time, filter(None, answers.pop("since"))), default=None)
        wait = None if since is None else max(now - since, timedelta(0))
        totals = {figure: total_of(numbers, cap) for figure, numbers in answers.items()}
        # They were looked for only among the rows that the other figures counted.
        capped = any(total.capped for total in totals.values())
        yield name, wait, totals | {"retrying": replace(totals["retrying"], capped=capped)}


def channel_named(db: Database, typed: str) -> str:
    """The channel that an operator means: defined here, paused, or with unfinished deliveries."""
    paused = PausedChannel.objects.on(db).values_list("channel", flat=True)
    known = counts.delivery_channels(db, {*channels, *paused})
    if typed in known:
        return typed
    alike = [name for name in known if name.lower() == typed.strip().lower()]
    return alike[0] if len(alike) == 1 else get_channel(typed).name
