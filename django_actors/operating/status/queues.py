"""Backlog and oldest wait, for each actor type and each channel."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from django_actors.db import Database
from django_actors.db.database import Statement
from django_actors.db.fields import read_time
from django_actors.db.inspection import counts
from django_actors.db.lanes import Due, Lane
from django_actors.models import PausedChannel
from django_actors.operating.status.figures import (
    ChannelQueue,
    Count,
    Queue,
    Tally,
    total_of,
)
from django_actors.registry import actor_types, channels, get_channel

#: For each queue and each of its figures, the queries whose answers make up that figure.
_Questions = Mapping[str, Mapping[str, list[Statement]]]


def actor_queues(db: Database, now: datetime, dead: Tally, cap: int) -> tuple[Queue, ...]:
    def figures(name: str) -> dict[str, list[Statement]]:
        scheduled = counts.messages("scheduled", name)
        due = [
            counts.messages("pending", name),
            scheduled.narrowed("queued_at <= %s", now),
        ]
        return {
            "backlog": [rows.count(cap) for rows in due],
            "since": [rows.select(rows.order) for rows in due],
            "scheduled": [scheduled.narrowed("queued_at > %s", now).count(cap)],
        }

    names = counts.message_types(db, {*actor_types, *dead.names})
    return tuple(
        Queue(name, name in actor_types, oldest_wait=wait, dead=dead.of(name), **found)
        for name, wait, found in _ask(db, {name: figures(name) for name in names}, now, cap)
    )


def channel_queues(
    db: Database, now: datetime, claim_time: datetime, dead: Tally, cap: int
) -> tuple[ChannelQueue, ...]:
    def figures(name: str) -> dict[str, list[Statement]]:
        due, lanes = Due(db, now, claim_time), [Lane(name, False), Lane(name, True)]
        backlog = [rows for lane in lanes for rows in due.rows(lane)]
        return {
            "backlog": [rows.count(cap) for rows in backlog],
            "since": [rows.select("next_attempt_at") for rows in backlog],
            "scheduled": [due.not_yet(lane, "pending").count(cap) for lane in lanes],
            "in_flight": [due.not_yet(lane, "in_flight").count(cap) for lane in lanes],
        }

    paused = dict(PausedChannel.objects.on(db).values_list("channel", "paused_at"))
    names = counts.delivery_channels(db, {*channels, *paused, *dead.names})
    return tuple(
        ChannelQueue(
            name,
            name in channels,
            oldest_wait=wait,
            dead=dead.of(name),
            paused_at=paused.get(name),
            **found,
        )
        for name, wait, found in _ask(db, {name: figures(name) for name in names}, now, cap)
    )


def _ask(
    db: Database, questions: _Questions, now: datetime, cap: int
) -> Iterator[tuple[str, timedelta | None, dict[str, Count]]]:
    flat = {
        (name, figure, number): query
        for name, figures in questions.items()
        for figure, queries in figures.items()
        for number, query in enumerate(queries)
    }
    found = counts.values(db, flat)
    for name, figures in questions.items():
        answers = {f: [found[name, f, n] for n in range(len(q))] for f, q in figures.items()}
        since = min(map(read_time, filter(None, answers.pop("since"))), default=None)
        wait = None if since is None else max(now - since, timedelta(0))
        yield name, wait, {figure: total_of(numbers, cap) for figure, numbers in answers.items()}


def channel_named(db: Database, typed: str) -> str:
    """The channel that an operator means: defined here, paused, or with unfinished deliveries."""
    paused = PausedChannel.objects.on(db).values_list("channel", flat=True)
    known = counts.delivery_channels(db, {*channels, *paused})
    if typed in known:
        return typed
    alike = [name for name in known if name.lower() == typed.strip().lower()]
    return alike[0] if len(alike) == 1 else get_channel(typed).name
