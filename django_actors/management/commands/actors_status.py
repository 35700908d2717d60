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
from django_actors.operating.status import Bucket, Count, Queue, Status, in_words
from django_actors.timing import clock

MAX_THRESHOLD = 10_000_000

_DEFAULTS = {
    "max_wait": "5m",
    "max_backlog": None,
    "max_dead": 0,
    "dead_within": "1d",
    "max_unrunnable": 0,
    "min_workers": 0,
}


def _number(text: str) -> int:
    if re.fullmatch(r"[0-9]{1,9}|[0-9]{1,3}([,_][0-9]{3}){1,2}", text.strip()):
        number = int(text.replace(",", ""))
        if number <= MAX_THRESHOLD:
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {MAX_THRESHOLD:,}.")


class Command(ActorsCommand):
    help = "Show what waits and why, dead work, tasks, schedules and workers."
    action = "status"
    visits_all = True

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        parser.add_argument("--check", action="store_true", help="exit 1 if a threshold is passed")
        group = parser.add_argument_group("thresholds", "Giving one implies --check.")
        for name, text in {
            "max_wait": "the oldest wait of any actor type or channel",
            "max_backlog": "the backlog of any actor type or channel",
            "max_dead": "dead messages and deliveries together",
            "dead_within": "how far back --max-dead looks",
            "max_unrunnable": "messages that no code here can run",
            "min_workers": "live workers",
        }.items():
            default = _DEFAULTS[name]
            group.add_argument(
                f"--{name.replace('_', '-')}",
                type=duration if isinstance(default, str) else _number,
                metavar="AGE" if isinstance(default, str) else "N",
                help=text if default is None else f"{text} (default {default})",
            )

    # The admin translates the words that it shares with this, but scripts read these.
    @translation.override(None)
    def run(self, **options: Any) -> None:
        given = {name: options[name] for name in _DEFAULTS if options[name] is not None}
        limits = _DEFAULTS | given
        # A count that stopped short of its threshold could never be over it.
        db = database()
        found = service.status(db, cap=max(service.CAP, given.get("max_backlog", 0) + 1))
        buckets = service.throughput(db)
        checking = options["check"] or bool(given)
        over = [*_queues_over(found, limits), *_totals_over(found, limits)] if checking else []
        if options["json"]:
            verdict = {"over": over} if checking else {}
            more = {"throughput": _plain(buckets), **_plain(_details(db, found))}
            self.stdout.write(json.dumps(_plain(found) | more | verdict))
        elif options["verbosity"]:
            for line in _report(found, _details(db, found), buckets):
                self.stdout.write(line)
        if over:
            raise CommandError("\n".join(map(printable, over)))


@dataclass(frozen=True, slots=True)
class _Details:
    """What no threshold needs, so a silent check does not read it."""

    waiting: tuple[service.Reason, ...]
    tasks: tuple[service.TaskFunction, ...]
    schedules: tuple[ScheduleStatus, ...]


def _details(db: Database, found: Status) -> _Details:
    waiting, tasks = service.waits(db, found.channels), service.task_functions(db, found.channels)
    return _Details(waiting, tasks, tuple(schedules(db)))


def _queues_over(found: Status, limits: dict[str, Any]) -> Iterator[str]:
    longest, most = clock.duration(limits["max_wait"], "--max-wait"), limits["max_backlog"]
    labelled: list[tuple[str, Queue]] = [(f"Actor type {q.name}", q) for q in found.actor_types]
    labelled += [(f"Channel {q.name}{' (paused)' * bool(q.paused_at)}", q) for q in found.channels]
    for label, queue in labelled:
        if queue.oldest_wait is not None and queue.oldest_wait > longest:
            waited = in_words(queue.oldest_wait)
            yield f"{label}: the oldest wait is {waited}, over --max-wait {in_words(longest)}."
        if most is not None and queue.backlog.value > most:
            yield f"{label}: the backlog is {queue.backlog}, over --max-backlog {most:,}."


def _totals_over(found: Status, limits: dict[str, Any]) -> Iterator[str]:
    age, most = clock.duration(limits["dead_within"], "--dead-within"), limits["max_dead"]
    dead = service.dead_within(database(), age, cap=max(service.CAP, most + 1))
    if dead.value > most:
        yield f"{dead} ended dead in the last {in_words(age)}, over --max-dead {most:,}."
    stranded, most = sum((s.count for s in found.unrunnable), Count()), limits["max_unrunnable"]
    # A sample cannot show that there are no more than that.
    if stranded.value > most or (stranded and stranded.capped):
        yield f"{stranded} message(s) cannot run here, over --max-unrunnable {most:,}."
    if len(found.workers) < limits["min_workers"]:
        yield f"{len(found.workers)} live worker(s), under --min-workers {limits['min_workers']:,}."


def _plain(value: Any) -> Any:
    """For JSON. A count is a number, and its record's `capped` lists those that mean "at least"."""
    if isinstance(value, Count):
        return value.value
    if isinstance(value, ScheduleStatus):
        names = "name", "runs", "when", "last_run_at", "next_run_at", "live"
        return {name: _plain(getattr(value, name)) for name in names}
    if is_dataclass(value):
        named = {field.name: getattr(value, field.name) for field in fields(value)}
        counts = {name: count for name, count in named.items() if isinstance(count, Count)}
        capped = {"capped": [name for name in counts if counts[name].capped]} if counts else {}
        return {name: _plain(part) for name, part in named.items()} | capped
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, datetime):
        return clock.utc(value).isoformat()
    return round(value.total_seconds(), 3) if isinstance(value, timedelta) else value


def _report(found: Status, details: _Details, buckets: Sequence[Bucket]) -> Iterator[str]:
    def row(queue: Queue, *more: object, paused: bool = False) -> list[object]:
        wait = "-" if queue.oldest_wait is None else in_words(queue.oldest_wait)
        name = f"{queue.name}{' (paused)' * paused}{' (not defined here)' * (not queue.defined)}"
        return [name, queue.backlog, wait, queue.scheduled, queue.dead, *more, queue.retrying]

    figures = ["backlog", "oldest wait", "scheduled", "dead"]
    yield from _table(
        ["Actor type", *figures, "retrying"], [row(queue) for queue in found.actor_types]
    )
    yield from _table(
        ["Channel", *figures, "in flight", "retrying"],
        [row(queue, queue.in_flight, paused=bool(queue.paused_at)) for queue in found.channels],
    )
    if details.waiting:
        yield from ["Why deliveries wait", *map(printable, _reasons(details.waiting)), ""]
    yield from _table(
        ["Task", "pending", "in flight", "succeeded", "dead"],
        [
            [f"{t.function} ({t.channel})", t.pending, t.in_flight, t.success, t.dead]
            for t in details.tasks
        ],
    )
    yield from _table(
        ["Schedule", "runs", "when", "next run"],
        [
            [s.name + " (no live worker)" * (not s.live), s.runs, s.when, _moment(s.next_run_at)]
            for s in details.schedules
        ],
    )
    yield from _table(
        ["Cannot run here", "messages"],
        [[f"{s.actor_type}.{s.operation}: {s.reason}", s.count] for s in found.unrunnable],
    )
    yield from _table(
        ["Live worker", "last heartbeat"],
        [[worker.name, f"{in_words(worker.heartbeat_age)} ago"] for worker in found.workers],
    )
    if not found.workers:
        yield "No live worker."
    yield f"Dead: {found.dead_messages} message(s) and {found.dead_deliveries} delivery(ies)."
    messages = sum((bucket.messages for bucket in buckets), Count())
    deliveries = sum((bucket.deliveries for bucket in buckets), Count())
    since = f"{clock.utc(buckets[0].start):%H:%M} UTC"
    yield f"Done since {since}: {messages} message(s) and {deliveries} delivery(ies)."


def _moment(when: datetime | None) -> str:
    return f"{clock.utc(when):%Y-%m-%d %H:%M:%S} UTC" if when else "-"


def _reasons(reasons: Sequence[service.Reason]) -> Iterator[str]:
    for reason in reasons:
        yield f"{reason.channel}: {reason}"
        for head in reason.heads if isinstance(reason, service.HeldInOrder) else ():
            state = f"{head.status.replace('_', ' ')}, {head.attempts} attempt(s)"
            yield f"  {head.order_key!r}: {head.held} behind {head.delivery_id} ({state})"


def _table(heading: Sequence[object], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if not rows:
        return
    cells = [[printable(cell) for cell in row] for row in (heading, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *figures in cells:
        yield "  ".join([name.ljust(first), *map(str.rjust, figures, widths)])
    yield ""
