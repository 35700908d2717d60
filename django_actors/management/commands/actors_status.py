"""`manage.py actors_status`: print the figures of `operating.status`, as tables or as JSON.

With `--check` or any threshold option, the command fails if a figure is past its threshold, so that
monitoring can run it.
"""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.core.management.base import CommandError, CommandParser
from django.utils import translation

from django_actors.db import Database, database
from django_actors.management.command import ActorsCommand, duration, printable
from django_actors.operating import status as service
from django_actors.operating.schedules import ScheduleStatus, schedules
from django_actors.operating.status import Count, QueueFigures, Status, ThroughputInterval, in_words
from django_actors.timing import clock

#: The largest number that a threshold option accepts.
MAX_THRESHOLD = 10_000_000

#: The thresholds of --check, by option. None means that there is no threshold.
_DEFAULTS = {
    "max_wait": "5m",
    "max_backlog": None,
    "max_dead": 0,
    "dead_within": "1d",
    "max_unrunnable": 0,
    "min_workers": 0,
}


def _threshold(text: str) -> int:
    """Parse a threshold option, which may be written as `1000`, `1,000` or `1_000`."""
    if re.fullmatch(r"[0-9]{1,9}|[0-9]{1,3}([,_][0-9]{3}){1,2}", text.strip()):
        number = int(text.replace(",", ""))
        if number <= MAX_THRESHOLD:
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {MAX_THRESHOLD:,}.")


class Command(ActorsCommand):
    help = "Show what waits and why, dead work, tasks, schedules and workers."
    action = "status"
    runs_on_all_databases = True

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        parser.add_argument("--check", action="store_true", help="exit 1 if a threshold is passed")
        group = parser.add_argument_group("thresholds", "Giving one implies --check.")
        for name, text in {
            "max_wait": "the oldest wait of any actor type or channel",
            "max_backlog": "the backlog of any actor type or channel",
            "max_dead": "dead messages and deliveries together",
            "dead_within": "how far back --max-dead looks",
            "max_unrunnable": "messages that no code here can run, and tasks that workers cannot",
            "min_workers": "live workers that are not stopping",
        }.items():
            default = _DEFAULTS[name]
            group.add_argument(
                f"--{name.replace('_', '-')}",
                type=duration if isinstance(default, str) else _threshold,
                metavar="AGE" if isinstance(default, str) else "N",
                help=text if default is None else f"{text} (default {default})",
            )

    # Some texts are shared with the admin and are translatable. The command always prints English,
    # because scripts read its output.
    @translation.override(None)
    def run(self, **options: Any) -> None:
        given = {name: options[name] for name in _DEFAULTS if options[name] is not None}
        limits = _DEFAULTS | given
        db = database()
        # Count past the threshold, or the backlog could never be found to exceed it.
        found = service.status(db, cap=max(service.COUNT_CAP, given.get("max_backlog", 0) + 1))
        intervals = service.throughput(db)
        checking = options["check"] or bool(given)
        over = (
            [*_queue_violations(found, limits), *_total_violations(found, limits)]
            if checking
            else []
        )
        if options["json"]:
            verdict = {"over": over} if checking else {}
            more = {"throughput": _for_json(intervals), **_for_json(_details(db, found))}
            self.stdout.write(json.dumps(_for_json(found) | more | verdict))
        elif options["verbosity"]:
            for line in _report_lines(found, _details(db, found), intervals):
                self.stdout.write(line)
        if over:
            raise CommandError("\n".join(map(printable, over)))


@dataclass(frozen=True, slots=True)
class _Details:
    """The parts of the report that no threshold needs. A check that prints nothing skips them."""

    waiting: tuple[service.Reason, ...]
    tasks: tuple[service.TaskFigures, ...]
    schedules: tuple[ScheduleStatus, ...]


def _details(db: Database, found: Status) -> _Details:
    waiting, tasks = (
        service.waiting_reasons(db, found.channels),
        service.task_functions(db, found.channels),
    )
    return _Details(waiting, tasks, tuple(schedules(db)))


def _queue_violations(found: Status, limits: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence for each actor type or channel that is past a threshold."""
    longest, most = clock.duration(limits["max_wait"], "--max-wait"), limits["max_backlog"]
    labelled: list[tuple[str, QueueFigures]] = [
        (f"Actor type {q.name}", q) for q in found.actor_types
    ]
    for channel in found.channels:
        note = " (paused)" if channel.paused_at else ""
        labelled.append((f"Channel {channel.name}{note}", channel))
    for label, queue in labelled:
        if queue.oldest_wait is not None and queue.oldest_wait > longest:
            waited = in_words(queue.oldest_wait)
            yield f"{label}: the oldest wait is {waited}, over --max-wait {in_words(longest)}."
        if most is not None and queue.backlog.value > most:
            yield f"{label}: the backlog is {queue.backlog}, over --max-backlog {most:,}."


def _total_violations(found: Status, limits: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence if dead work, unrunnable work or workers are past a threshold."""
    age, most = clock.duration(limits["dead_within"], "--dead-within"), limits["max_dead"]
    dead = service.dead_within(database(), age, cap=max(service.COUNT_CAP, most + 1))
    if dead.value > most:
        yield f"{dead} ended dead in the last {in_words(age)}, over --max-dead {most:,}."
    yield from _unrunnable_violations(found, limits["max_unrunnable"])
    active, least = len(found.active_workers), limits["min_workers"]
    if active < least:
        stopping = len(found.workers) - active
        note = f" besides {stopping} stopping" if stopping else ""
        yield f"{active} live worker(s){note}, under --min-workers {least:,}."


def _unrunnable_violations(found: Status, most: int) -> Iterator[str]:
    """Yield sentences if the messages and deliveries that cannot run are together over `most`."""
    messages = sum((each.count for each in found.unrunnable), Count())
    deliveries = sum((queue.cannot_run for queue in found.channels if queue.cannot_run), Count())
    total = messages + deliveries
    # A capped count comes from a sample, so the true number may be over any threshold.
    if total.value <= most and not total.capped:
        return
    parts = [f"{messages} message(s) cannot run here"] if messages else []
    if deliveries:
        parts.append(f"{deliveries} delivery(ies) wait for a worker that can run them")
    yield f"{' and '.join(parts)}, over --max-unrunnable {most:,}."
    for reason in service.cannot_run(database(), found.channels):
        for cause in reason.causes:
            yield f"Channel {reason.channel}: {cause}"


def _for_json(value: Any) -> Any:
    """Convert a record of the status to values that `json.dumps` accepts.

    A `Count` becomes a number. A record with counts gets the key `capped`, which lists the counts
    that mean "at least this many". A length of time becomes seconds.
    """
    if isinstance(value, Count):
        return value.value
    if isinstance(value, ScheduleStatus):
        names = "name", "runs", "when", "last_run_at", "next_run_at", "live"
        return {name: _for_json(getattr(value, name)) for name in names}
    if is_dataclass(value):
        named = {field.name: getattr(value, field.name) for field in fields(value)}
        counts = {name: count for name, count in named.items() if isinstance(count, Count)}
        capped = {"capped": [name for name in counts if counts[name].capped]} if counts else {}
        return {name: _for_json(part) for name, part in named.items()} | capped
    if isinstance(value, tuple):
        return [_for_json(part) for part in value]
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, datetime):
        return clock.utc(value).isoformat()
    return round(value.total_seconds(), 3) if isinstance(value, timedelta) else value


def _report_lines(
    found: Status, details: _Details, intervals: Sequence[ThroughputInterval]
) -> Iterator[str]:
    """Yield the lines of the report that is printed without `--json`."""

    def row(queue: QueueFigures, *more: object, paused: bool = False) -> list[object]:
        wait = "-" if queue.oldest_wait is None else in_words(queue.oldest_wait)
        name = f"{queue.name} (paused)" if paused else queue.name
        if not queue.defined:
            name += " (not defined here)"
        return [name, queue.backlog, wait, queue.scheduled, queue.dead, *more, queue.retrying]

    figures = ["backlog", "oldest wait", "scheduled", "dead"]
    yield from _table_lines(
        ["Actor type", *figures, "retrying"], [row(queue) for queue in found.actor_types]
    )
    yield from _table_lines(
        ["Channel", *figures, "in flight", "overrunning", "retrying"],
        [row(q, q.in_flight, q.overrunning, paused=bool(q.paused_at)) for q in found.channels],
    )
    if details.waiting:
        yield from ["Why deliveries wait", *map(printable, _reason_lines(details.waiting)), ""]
    yield from _table_lines(
        ["Task", "pending", "in flight", "overrunning", "succeeded", "dead"],
        [
            [
                f"{t.function} ({t.channel})",
                t.pending,
                t.in_flight,
                t.overrunning,
                t.success,
                t.dead,
            ]
            for t in details.tasks
        ],
    )
    yield from _table_lines(
        ["Schedule", "runs", "when", "next run"],
        [
            [
                s.name if s.live else f"{s.name} (no live worker)",
                s.runs,
                s.when,
                _moment(s.next_run_at),
            ]
            for s in details.schedules
        ],
    )
    yield from _table_lines(
        ["Cannot run here", "messages"],
        [[f"{s.actor_type}.{s.operation}: {s.reason}", s.count] for s in found.unrunnable],
    )
    yield from _table_lines(
        ["Live worker", "last heartbeat"],
        [
            [f"{w.name} (stopping)" if w.stopping else w.name, f"{in_words(w.heartbeat_age)} ago"]
            for w in found.workers
        ],
    )
    if not found.workers:
        yield "No live worker."
    elif not found.active_workers:
        yield "Every live worker is stopping, so nothing new is taken."
    yield f"Dead: {found.dead_messages} message(s) and {found.dead_deliveries} delivery(ies)."
    messages = sum((interval.messages for interval in intervals), Count())
    deliveries = sum((interval.deliveries for interval in intervals), Count())
    since = f"{clock.utc(intervals[0].start):%H:%M} UTC"
    yield f"Done since {since}: {messages} message(s) and {deliveries} delivery(ies)."


def _moment(when: datetime | None) -> str:
    return f"{clock.utc(when):%Y-%m-%d %H:%M:%S} UTC" if when else "-"


def _reason_lines(reasons: Sequence[service.Reason]) -> Iterator[str]:
    for reason in reasons:
        yield f"{reason.channel}: {reason}"
        for head in reason.heads if isinstance(reason, service.HeldInOrder) else ():
            state = f"{head.status.replace('_', ' ')}, {head.attempts} attempt(s)"
            state = f"{head.function}, {state}" if head.function else state
            yield f"  {head.order_key!r}: {head.held} behind {head.delivery_id} ({state})"
        for cause in reason.causes if isinstance(reason, service.CannotRun) else ():
            yield f"  {cause.count} of {cause}" if cause.function else f"  {cause}"


def _table_lines(heading: Sequence[object], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """Yield the lines of a table with aligned columns, or nothing if it has no rows."""
    if not rows:
        return
    cells = [[printable(cell) for cell in row] for row in (heading, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *figures in cells:
        yield "  ".join([name.ljust(first), *map(str.rjust, figures, widths)])
    yield ""
