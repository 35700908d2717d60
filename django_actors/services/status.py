"""What is waiting, what died and who is working, at a cost that does not grow with the tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import dropwhile, islice

from django.db.models import OuterRef, Subquery

from django_actors import clock
from django_actors.db import Database, database
from django_actors.db.fields import read_time
from django_actors.db.inspection import counts
from django_actors.db.rows import DELIVERY, MESSAGE
from django_actors.models import Instance, Message, PausedChannel, Worker
from django_actors.models.workers import LIVE_SECONDS
from django_actors.registry import actor_types, channels, get_channel

CAP = 10_000
#: How many of a type's first messages are searched for operations that no code defines.
SAMPLE = 1_000
MAX_WORKERS = 1_000


@dataclass(frozen=True, slots=True)
class Count:
    """`capped` means "at least": counting stopped early. As text, `12` or `10,000+`."""

    value: int = 0
    capped: bool = False

    def __add__(self, other: Count) -> Count:
        return Count(self.value + other.value, self.capped or other.capped)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __str__(self) -> str:
        return f"{self.value:,}{'+' * self.capped}"


@dataclass(frozen=True, slots=True)
class Queue:
    """An actor type or a channel. `backlog` is due and unfinished; `scheduled` is not yet due."""

    name: str
    defined: bool
    backlog: Count
    scheduled: Count
    oldest_wait: timedelta | None
    dead: Count


@dataclass(frozen=True, slots=True)
class ChannelQueue(Queue):
    """`in_flight` is held under a claim. A delivery whose claim has expired is backlog again."""

    in_flight: Count
    paused_at: datetime | None


@dataclass(frozen=True, slots=True)
class Stranded:
    """Unfinished messages that no code in this process can run."""

    actor_type: str
    operation: str
    count: Count
    reason: str


@dataclass(frozen=True, slots=True)
class LiveWorker:
    name: str
    actor_types: tuple[str, ...]
    channels: tuple[str, ...]
    started_at: datetime
    heartbeat_at: datetime
    heartbeat_age: timedelta


@dataclass(frozen=True, slots=True)
class Bucket:
    """What finished from `start` until `end`. Dead work is counted apart from the rest."""

    start: datetime
    end: datetime
    messages: Count
    deliveries: Count
    dead: Count


@dataclass(frozen=True, slots=True)
class Status:
    actor_types: tuple[Queue, ...]
    channels: tuple[ChannelQueue, ...]
    dead_messages: Count
    dead_deliveries: Count
    unrunnable: tuple[Stranded, ...]
    workers: tuple[LiveWorker, ...]


def status(cap: int = CAP) -> Status:
    """Every actor type and channel that is defined here, paused, or has unfinished or dead work."""
    db, now = database(), clock.now()
    database_now = db.now()
    columns = {MESSAGE: "actor_type", DELIVERY: "channel"}
    found = counts.tallies(db, {t: counts.dead(t).tally(c, cap) for t, c in columns.items()})
    dead = {table: _Tally(found[table], cap) for table in columns}
    types = _actor_queues(db, now, dead[MESSAGE], cap)
    return Status(
        actor_types=types,
        channels=_channel_queues(db, now, database_now, dead[DELIVERY], cap),
        dead_messages=dead[MESSAGE].total,
        dead_deliveries=dead[DELIVERY].total,
        unrunnable=tuple(_stranded(db, types)),
        workers=_live_workers(database_now),
    )


def throughput(buckets: int = 12, width: timedelta = timedelta(minutes=5)) -> tuple[Bucket, ...]:
    """Oldest first. Buckets start on multiples of `width`, so the last is still filling."""
    now = clock.now()
    last = now - (now - datetime(1970, 1, 1, tzinfo=UTC)) % width
    starts = [last - width * back for back in reversed(range(buckets))]
    series = {
        "messages": [(MESSAGE, "completed"), (MESSAGE, "rejected")],
        "deliveries": [(DELIVERY, "success"), (DELIVERY, "suppressed")],
        "dead": [(MESSAGE, "dead"), (DELIVERY, "dead")],
    }
    queries = {
        (start, kind): counts.finished(*kind, start, start + width).count(CAP)
        for start in starts
        for kinds in series.values()
        for kind in kinds
    }
    found = counts.values(database(), queries)
    return tuple(
        Bucket(
            clock.for_project(start),
            clock.for_project(start + width),
            **{name: _sum((found[start, k] for k in kinds), CAP) for name, kinds in series.items()},
        )
        for start in starts
    )


def dead_within(age: timedelta, cap: int = CAP) -> Count:
    """Messages and deliveries that died this recently, and have not been retried."""
    since = clock.now() - age
    queries = {
        table: counts.dead(table).narrowed("finished_at >= %s", since).count(cap)
        for table in (MESSAGE, DELIVERY)
    }
    return _sum(counts.values(database(), queries).values(), cap)


def channel_named(typed: str) -> str:
    """The channel that an operator means: defined here, paused, or with unfinished deliveries."""
    paused = PausedChannel.objects.values_list("channel", flat=True)
    known = counts.delivery_channels(database(), {*channels, *paused})
    if typed in known:
        return typed
    alike = [name for name in known if name.lower() == typed.strip().lower()]
    return alike[0] if len(alike) == 1 else get_channel(typed).name


def in_words(age: timedelta) -> str:
    """Its two largest units, such as `3h 5m`."""
    if age < timedelta(seconds=1):
        return f"{age.total_seconds():.2g}s" if age >= timedelta(milliseconds=1) else "0s"
    parts = {"d": age.days, "h": age.seconds // 3600, "m": age.seconds // 60 % 60}
    units = dropwhile(lambda part: not part[1], {**parts, "s": age.seconds % 60}.items())
    return " ".join(f"{number}{unit}" for unit, number in islice(units, 2) if number)


def _sum(numbers: Iterable[int], cap: int) -> Count:
    return sum((Count(number, number >= cap) for number in numbers), Count())


class _Tally:
    """Counts by name among the first `cap` rows. Past them, any name may have more."""

    def __init__(self, found: Mapping[str, tuple[int, int]], cap: int) -> None:
        self.names = {name: count for name, (count, _) in found.items()}
        self.total = _sum([sum(self.names.values())], cap)

    def of(self, name: str) -> Count:
        return Count(self.names.get(name, 0), self.total.capped)


#: For each queue and each of its figures, the queries whose answers make up that figure.
_Questions = Mapping[str, Mapping[str, list[counts.Query]]]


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
        yield name, wait, {figure: _sum(numbers, cap) for figure, numbers in answers.items()}


def _actor_queues(db: Database, now: datetime, dead: _Tally, cap: int) -> tuple[Queue, ...]:
    def figures(name: str) -> dict[str, list[counts.Query]]:
        scheduled = counts.messages("scheduled", name)
        due = [
            counts.messages("pending", name),
            scheduled.narrowed("queued_at <= %s", now),
        ]
        return {
            "backlog": [rows.count(cap) for rows in due],
            "since": [rows.first(rows.order) for rows in due],
            "scheduled": [scheduled.narrowed("queued_at > %s", now).count(cap)],
        }

    names = counts.message_types(db, {*actor_types, *dead.names})
    return tuple(
        Queue(name, name in actor_types, oldest_wait=wait, dead=dead.of(name), **found)
        for name, wait, found in _ask(db, {name: figures(name) for name in names}, now, cap)
    )


def _channel_queues(
    db: Database, now: datetime, claim_time: datetime, dead: _Tally, cap: int
) -> tuple[ChannelQueue, ...]:
    def figures(name: str) -> dict[str, list[counts.Query]]:
        def rows(status: str, condition: str, moment: datetime) -> list[counts.Range]:
            lanes = (counts.deliveries(status, name, digested) for digested in (False, True))
            return [lane.narrowed(condition, moment) for lane in lanes]

        due = rows("pending", "next_attempt_at <= %s", now)
        due += rows("in_flight", "claim_expires_at <= %s", claim_time)
        held = rows("in_flight", "claim_expires_at > %s", claim_time)
        return {
            "backlog": [lane.count(cap) for lane in due],
            "since": [lane.first(lane.order) for lane in due],
            "scheduled": [lane.count(cap) for lane in rows("pending", "next_attempt_at > %s", now)],
            "in_flight": [lane.count(cap) for lane in held],
        }

    paused = dict(PausedChannel.objects.values_list("channel", "paused_at"))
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


def _stranded(db: Database, queues: Iterable[Queue]) -> Iterator[Stranded]:
    """Each operation is judged by its oldest message, which is the one that a deploy left."""
    queries = {
        (queue.name, status): counts.messages(status, queue.name).tally("operation", SAMPLE)
        for queue in queues
        if queue.backlog or queue.scheduled
        for status in ("pending", "scheduled")
    }
    found: dict[tuple[str, str], Count] = {}
    oldest = []
    for (actor_type, _), operations in counts.tallies(db, queries).items():
        tally = _Tally(operations, SAMPLE)
        for name, (_, id_) in operations.items():
            found[actor_type, name] = found.get((actor_type, name), Count()) + tally.of(name)
            oldest.append(id_)
    instance = Instance.objects.filter(
        actor_type=OuterRef("actor_type"), actor_id=OuterRef("actor_id")
    )
    rows = Message.objects.filter(pk__in=oldest).annotate(
        version=Subquery(instance.values("state_version"))
    )
    stranded = {}
    for actor_type, name, arguments, version in rows.values_list(
        "actor_type", "operation", "arguments", "version"
    ):
        count = found[actor_type, name]
        if reason := _missing_code(actor_type, name):
            stranded[actor_type, name] = Stranded(actor_type, name, count, reason)
        elif reason := _other_code(actor_type, name, arguments, version or 0):
            at_least_one = Count(1, count != Count(1))
            stranded[actor_type, name] = Stranded(actor_type, name, at_least_one, reason)
    return (stranded[key] for key in sorted(stranded))


def _missing_code(actor_type: str, name: str) -> str | None:
    if actor_type not in actor_types:
        return "no such actor type"
    return None if name in actor_types[actor_type].operations else "no such operation"


def _other_code(actor_type: str, name: str, arguments: Iterable[str], version: int) -> str | None:
    kind = actor_types[actor_type]
    operation = kind.operations[name]
    if version > kind.cls.state_version:
        return f"state is stored at version {version}, but the code is at {kind.cls.state_version}"
    required = set(operation.names) - set(operation.defaults)
    if operation.report_type or required <= set(arguments) <= set(operation.names):
        return None
    return "the stored arguments do not fit the operation's parameters"


def _live_workers(now: datetime) -> tuple[LiveWorker, ...]:
    live = Worker.objects.filter(heartbeat_at__gte=now - timedelta(seconds=LIVE_SECONDS))
    return tuple(
        LiveWorker(
            worker.name,
            tuple(worker.actor_types),
            tuple(worker.channels),
            worker.started_at,
            worker.heartbeat_at,
            max(now - clock.utc(worker.heartbeat_at), timedelta(0)),
        )
        for worker in live.order_by("name")[:MAX_WORKERS]
    )
