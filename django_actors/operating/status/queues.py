"""Count the work of each actor type and each channel, and the work that has finished lately.

Most figures count a *status filter*, which is a named set of rows such as "backlog". The stores
define each filter as a list of index ranges, and the admin's lists read the same ranges. Counting
stops after `cap` rows of each range, and the resulting `Count` then means "at least this many".
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import OuterRef, Subquery
from django.utils.translation import gettext

from django_actors.carried import missing_carrier_reason
from django_actors.db import Database, ranges
from django_actors.db.fields import read_time
from django_actors.db.ranges import FilteredRange
from django_actors.deliveries.store import monitoring as delivery_store
from django_actors.deliveries.store.queues import Due
from django_actors.mailbox.store import monitoring as message_store
from django_actors.models import Instance, Message, PausedChannel, Worker
from django_actors.models.housekeeping import live_at
from django_actors.operating.status.figures import (
    COUNT_CAP,
    SAMPLE_SIZE,
    ChannelFigures,
    Count,
    LiveWorker,
    QueueFigures,
    Status,
    ThroughputInterval,
    UnrunnableMessages,
    total_of,
)
from django_actors.registry import actor_types, channels, get_channel
from django_actors.timing import clock

#: The most live workers that a status lists.
MAX_WORKERS = 1_000

#: The fields of `QueueFigures` and `ChannelFigures`, and the status filter that each field counts.
_ACTOR_TYPE_FILTERS = {"backlog": "backlog", "scheduled": "not_due", "retrying": "retrying"}
_CHANNEL_FILTERS = {
    **_ACTOR_TYPE_FILTERS,
    "in_flight": "claimed",
    "overrunning": "overrunning",
    "cannot_run": "cannot_run",
}
#: The fields whose rows are looked for among the rows that other fields count, and those fields.
_FOUND_AMONG = {
    "retrying": ("backlog", "scheduled", "in_flight"),
    "overrunning": ("in_flight",),
    "cannot_run": ("backlog", "scheduled"),
}


def status(db: Database, cap: int = COUNT_CAP) -> Status:
    """Return the figures of the actor types and the channels, and the live workers.

    An actor type or a channel is included if this process defines it, if it is paused, or if it has
    unfinished or dead work.
    """
    # Claims and heartbeats are always timed by the database's clock, also in a project's tests.
    now, database_now = clock.now(db), db.now()
    of_types = _actor_type_figures(db, now, cap)
    of_channels = _channel_figures(db, Due(db, now, database_now), cap)
    return Status(
        actor_types=of_types,
        channels=of_channels,
        dead_messages=sum((queue.dead for queue in of_types), Count()),
        dead_deliveries=sum((queue.dead for queue in of_channels), Count()),
        unrunnable=_unrunnable_messages(db, of_types),
        workers=_live_workers(db, database_now),
    )


def channel_named(db: Database, typed: str) -> str:
    """Return the name of the channel that an operator typed, or raise `UnknownChannel`.

    The channel must be defined in this process, be paused, or have unfinished deliveries. Letter
    case and surrounding spaces are ignored if that leaves exactly one match.
    """
    paused = PausedChannel.objects.on(db).values_list("channel", flat=True)
    known = delivery_store.channels_with_unfinished_deliveries(db, {*channels, *paused})
    if typed in known:
        return typed
    alike = [name for name in known if name.lower() == typed.strip().lower()]
    return alike[0] if len(alike) == 1 else get_channel(typed).name


def _actor_type_figures(db: Database, now: datetime, cap: int) -> tuple[QueueFigures, ...]:
    dead = message_store.count_dead_by_actor_type(db, cap)
    names = message_store.types_with_unfinished_messages(db, {*actor_types, *dead})
    filters = {
        name: {
            field: message_store.status_filter(db, filter_name, now, name)
            for field, filter_name in _ACTOR_TYPE_FILTERS.items()
        }
        for name in names
    }
    return tuple(
        QueueFigures(name, name in actor_types, dead=total_of([dead.get(name, 0)], cap), **fields)
        for name, fields in _count_filters(db, filters, "queued_at", now, cap).items()
    )


def _channel_figures(db: Database, due: Due, cap: int) -> tuple[ChannelFigures, ...]:
    paused = dict(PausedChannel.objects.on(db).values_list("channel", "paused_at"))
    dead = delivery_store.count_dead_by_channel(db, cap)
    names = delivery_store.channels_with_unfinished_deliveries(db, {*channels, *paused, *dead})
    filters = {
        name: {
            field: delivery_store.status_filter(filter_name, due, name)
            for field, filter_name in _CHANNEL_FILTERS.items()
        }
        for name in names
    }
    return tuple(
        ChannelFigures(
            name,
            name in channels,
            dead=total_of([dead.get(name, 0)], cap),
            paused_at=paused.get(name),
            **fields,
        )
        for name, fields in _count_filters(db, filters, "next_attempt_at", due.now, cap).items()
    )


def _count_filters(
    db: Database,
    filters: Mapping[str, Mapping[str, Sequence[FilteredRange]]],
    due_column: str,
    now: datetime,
    cap: int,
) -> dict[str, dict[str, Any]]:
    """Count the status filters of many actor types or channels, in a single statement.

    `filters` has each queue's filters, by the name of the field that they are counted for. The
    result has each queue's counts under those names, and its `oldest_wait`. `due_column` says since
    when a row has been due, and the ranges of the backlog must be sorted by that column.
    """
    queries = {}
    for name, by_field in filters.items():
        for field, status_filter in by_field.items():
            queries[name, field] = [each.count(cap) for each in status_filter]
        queries[name, "due_since"] = [each.rows.select(due_column) for each in by_field["backlog"]]
    found = ranges.value_lists(db, queries)

    figures = {}
    for name, by_field in filters.items():
        counts = {field: total_of(found[name, field], cap) for field in by_field}
        capped = {field for field, count in counts.items() if count.capped}
        for field in counts.keys() & _FOUND_AMONG.keys():
            counts[field] = Count(counts[field].value, not capped.isdisjoint(_FOUND_AMONG[field]))
        due_since = [read_time(stored) for stored in found[name, "due_since"] if stored]
        oldest_wait = max(now - min(due_since), timedelta(0)) if due_since else None
        figures[name] = {**counts, "oldest_wait": oldest_wait}
    return figures


def _live_workers(db: Database, now: datetime) -> tuple[LiveWorker, ...]:
    live = Worker.objects.on(db).filter(live_at(now))
    return tuple(
        LiveWorker(
            worker.name,
            tuple(worker.actor_types),
            tuple(worker.channels),
            worker.started_at,
            worker.heartbeat_at,
            max(now - clock.utc(worker.heartbeat_at), timedelta(0)),
            stopping=worker.stopping_at is not None,
        )
        for worker in live.order_by("name")[:MAX_WORKERS]
    )


# Messages that cannot run


def _unrunnable_messages(
    db: Database, queues: Iterable[QueueFigures]
) -> tuple[UnrunnableMessages, ...]:
    """Return the operations with unfinished messages that the code in this process cannot run.

    Only the oldest message of each operation and status is examined, because a message from before
    a deploy is the most likely not to fit the new code.
    """
    types = [queue.name for queue in queues if queue.backlog or queue.scheduled]
    samples = message_store.tally_unfinished_operations(db, types, SAMPLE_SIZE)
    counts: dict[tuple[str, str], Count] = {}
    oldest_ids = []
    for (actor_type, _status), operations in samples.items():
        is_sample_full = sum(tally.rows for tally in operations.values()) >= SAMPLE_SIZE
        for operation, tally in operations.items():
            key = actor_type, operation
            counts[key] = counts.get(key, Count()) + Count(tally.rows, capped=is_sample_full)
            oldest_ids.append(tally.lowest_id)

    instance = Instance.objects.on(db).filter(
        actor_type=OuterRef("actor_type"), actor_id=OuterRef("actor_id")
    )
    oldest = (
        Message.objects.on(db)
        .filter(pk__in=oldest_ids)
        .annotate(version=Subquery(instance.values("state_version")))
        .values_list("actor_type", "operation", "arguments", "version", "isolated_by")
    )
    unrunnable = {}
    for actor_type, operation, arguments, version, isolated_by in oldest:
        key = actor_type, operation
        if reason := _why_undefined(*key):
            unrunnable[key] = UnrunnableMessages(*key, counts[key], reason)
        elif reason := missing_carrier_reason(isolated_by) or _why_incompatible(
            *key, arguments, version or 0
        ):
            # This reason is about one message. The operation's other messages may be able to run.
            at_least_one = Count(1, capped=counts[key] != Count(1))
            unrunnable[key] = UnrunnableMessages(*key, at_least_one, reason)
    return tuple(unrunnable[key] for key in sorted(unrunnable))


def _why_undefined(actor_type: str, operation: str) -> str | None:
    """Return the reason if this process lacks the actor type or the operation."""
    if actor_type not in actor_types:
        return gettext("no such actor type")
    return None if operation in actor_types[actor_type].operations else gettext("no such operation")


def _why_incompatible(
    actor_type: str, operation_name: str, arguments: Collection[str], state_version: int
) -> str | None:
    """Return the reason if an actor's stored state or a message's arguments do not fit the code."""
    definition = actor_types[actor_type]
    operation = definition.operations[operation_name]
    if state_version > definition.cls.state_version:
        words = gettext("state is stored at version %(stored)d, but the code is at %(code)d")
        return words % {"stored": state_version, "code": definition.cls.state_version}
    required = set(operation.names) - set(operation.defaults)
    # The library itself supplies the arguments of an operation that receives a report.
    if operation.report_type or required <= set(arguments) <= set(operation.names):
        return None
    return gettext("the stored arguments do not fit the operation's parameters")


# Work that has finished lately


def throughput(
    db: Database, intervals: int = 12, width: timedelta = timedelta(minutes=5), cap: int = COUNT_CAP
) -> tuple[ThroughputInterval, ...]:
    """Count the work that finished in each of the latest intervals, oldest interval first.

    An interval starts on a multiple of `width`, so the last interval has not ended yet.
    """
    now = clock.now(db)
    last_start = now - (now - datetime(1970, 1, 1, tzinfo=UTC)) % width
    starts = [last_start - width * back for back in reversed(range(intervals))]
    queries = {}
    for start in starts:
        end = start + width
        ranges_by_field = {
            "messages": message_store.finished_between("done", start, end),
            "deliveries": delivery_store.finished_between("done", start, end),
            "dead_messages": message_store.finished_between("dead", start, end),
            "dead_deliveries": delivery_store.finished_between("dead", start, end),
        }
        for field, parts in ranges_by_field.items():
            queries[start, field, "count"] = [rows.count(cap) for rows in parts]
            queries[start, field, "capped_at"] = [
                rows.select("finished_at", offset=cap - 1) for rows in parts
            ]
    found = ranges.value_lists(db, queries)

    def count(start: datetime, field: str) -> Count:
        total, elapsed = Count(), min(width, now - start)
        numbers, capped_times = found[start, field, "count"], found[start, field, "capped_at"]
        for number, capped_at in zip(numbers, capped_times, strict=True):
            if capped_at is None:
                total += Count(number)
            else:
                # Assume that the rest of the interval went at the pace of the counted part.
                counted = max(read_time(capped_at) - start, timedelta(seconds=1))
                rest = number * max(0, elapsed / counted - 1)
                total += Count(number, capped=True, estimated_rest=rest)
        return total

    return tuple(
        ThroughputInterval(
            clock.for_project(start),
            clock.for_project(start + width),
            messages=count(start, "messages"),
            deliveries=count(start, "deliveries"),
            dead=count(start, "dead_messages") + count(start, "dead_deliveries"),
            dead_messages=count(start, "dead_messages"),
            dead_deliveries=count(start, "dead_deliveries"),
        )
        for start in starts
    )


def dead_within(db: Database, age: timedelta, cap: int = COUNT_CAP) -> Count:
    """Count the messages and deliveries that died at most `age` ago, and are still dead."""
    start = clock.now(db) - age
    queries = {
        "messages": message_store.dead_since(start).count(cap),
        "deliveries": delivery_store.dead_since(start).count(cap),
    }
    return total_of(ranges.values(db, queries).values(), cap)
