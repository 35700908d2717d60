"""Take due deliveries under a claim. `send` goes on from here, and `rota` says which are next."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice, repeat
from uuid import UUID

from django_actors.codec import loads
from django_actors.db import Database, ranges
from django_actors.db.fields import read_time
from django_actors.db.statements import Statement, as_uuid, id_list
from django_actors.db.tables import DELIVERY, GATE
from django_actors.deliveries import failures, ordering, outcomes
from django_actors.deliveries.fairness import Candidate, Contest, FairnessState
from django_actors.deliveries.limits import Allowance, lock_gate
from django_actors.deliveries.store import positions
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.deliveries.store.queues import UNFINISHED, DeliveryQueue, Due, pause_of
from django_actors.deliveries.store.rows import DeliveryRow
from django_actors.exceptions import InvalidArguments, InvalidPayload
from django_actors.identifiers import exact_id, stored_name
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery, DeliveryStatus
from django_actors.registry.channels import Limits, limits_of
from django_actors.telemetry import telemetry
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline

MAX_CLAIM = 10_000
SUSPECT_AFTER = 3
MAX_LOST_CLAIMS = 10
#: A transaction looks no further once it has ended this many rows that must not be sent.
ENOUGH_ENDED = 200
#: How long a claim by hand waits for another to leave a channel's gate.
_GATE_WAIT = 1.0

Choice = tuple[Candidate, Contest]


def claim_ttl(value: object) -> timedelta:
    ttl = clock.duration(value, "ttl")
    if not ttl:
        raise InvalidPayload("ttl must be more than zero.")
    return ttl


def given_time(now: object) -> datetime | None:
    if now is not None and not isinstance(now, datetime):
        raise InvalidArguments(f"now is {type(now).__name__}, expected a datetime.")
    return None if now is None else clock.moment(now, "now")


def waiting_channels(db: Database) -> list[str]:
    """Every channel with unfinished rows: one step through the index each, however many rows."""
    found: set[str] = set()
    for status in UNFINISHED:
        waiting = Delivery.objects.on(db).filter(status=status, next_attempt_at__isnull=False)
        names, last = waiting.order_by("channel").values_list("channel", flat=True), ""
        while last := names.filter(channel__gt=last).first() or "":
            found.add(last)
    return sorted(found)


@dataclass(frozen=True, slots=True)
class Claimer:
    """How the claims of a worker, of `drain` and of a project's own loop differ."""

    #: By alias and lane.
    rotas: dict[tuple[str, DeliveryQueue], FairnessState] = field(
        default_factory=lambda: defaultdict(FairnessState)
    )
    obeys_rates: bool = True


_BY_HAND = Claimer()


class Claim:
    """Up to `limit` single deliveries. `now` replaces every clock, for tests."""

    digested = False
    #: What `take` needs to know of each candidate.
    columns: tuple[str, ...] = ()
    #: Its channel has nothing better to do than to tidy up.
    at_leisure = True

    def __init__(
        self,
        db: Database,
        node_id: object,
        limit: object,
        ttl: object,
        channels: Iterable[str] | None,
        now: object = None,
        claimer: Claimer = _BY_HAND,
    ) -> None:
        if type(limit) is not int or not 0 <= limit <= MAX_CLAIM:
            raise InvalidPayload(f"limit is {limit!r}, expected 0 to {MAX_CLAIM:,}.")
        self.db, self.node_id, self.limit = db, exact_id(node_id, "node_id"), limit
        self.ttl, self.given_time, self.claimer = claim_ttl(ttl), given_time(now), claimer
        names = [channels] if isinstance(channels, str) else channels
        self.channels = None if names is None else {stored_name(name, "channel") for name in names}

    def once(self) -> list[ClaimedDelivery]:
        """One transaction, for a worker, which has other channels to serve and claims to extend."""
        return self.db.retrier().commit(self._run)

    def until_any(self) -> list[ClaimedDelivery]:
        """Rows that only had to be ended or sorted are no reason to say that nothing is due."""
        patience = Deadline(_GATE_WAIT)
        while not (claimed := self.once()) and self.limit:
            if not (self.ended or self.has_more_aside or (self.shut_out and patience.pause(0.01))):
                break
        return claimed

    @property
    def wait(self) -> float | None:
        """After a claim that a rate held back: the seconds until another may get more."""
        return min((wait for contest in self.contests for wait in contest.waits()), default=None)

    def _run(self) -> list[ClaimedDelivery]:
        self.ended, self.has_more_aside, self.shut_out = 0, False, False
        self.now = self.given_time or clock.now(self.db)
        self.contests = list(self._open_contests())
        claimed = self.take() if self.is_clock_settled else []
        for contest in self.contests:
            if contest.allowance:
                contest.allowance.save()
        return claimed

    def _open_contests(self) -> Iterator[Contest]:
        db, due = self.db, Due(self.db, self.now, self.given_time)
        names = waiting_channels(db) if self.channels is None else sorted(self.channels)
        lanes = [DeliveryQueue(name, self.digested) for name in names]
        questions: list[Statement] = [(f"SELECT {db.NOW}", ())]
        for lane in lanes:
            expired = due.due(lane, DeliveryStatus.IN_FLIGHT.value).select("id")
            questions += [pause_of(lane), positions.selecting_last(db, lane), expired]
        answers = iter(ranges.values(db, dict(enumerate(questions))).values())
        database_time = read_time(next(answers))
        self.is_clock_settled = bool(self.given_time) or clock.is_settled(
            db, database_time, self.now
        )
        if not self.is_clock_settled:
            return
        self.claim_time = self.given_time or database_time
        self.due = due._replace(claim_time=self.claim_time)
        for lane in lanes:
            paused, last, expired = islice(answers, 3)
            has_rows = last is not None or expired is not None
            if has_rows and not paused and (contest := self._open(lane, last, bool(expired))):
                yield contest

    def _open(
        self, lane: DeliveryQueue, last_track: int | None, has_expired: bool
    ) -> Contest | None:
        db, limits, allowance = self.db, limits_of(lane.channel), None
        if not self.claimer.obeys_rates:
            limits = Limits(max_in_flight=limits.max_in_flight)
        has_unsorted, aside = (
            (last_track or 0) > positions.HELD,
            ordering.Aside(False, False, last_track),
        )
        if (last_track or 0) >= positions.ASLEEP:
            aside = ordering.look_aside(db, lane, self.now)
        if has_unsorted or aside.has_vacancies or any(limits):
            gate = lock_gate(db, lane.channel)
            self.shut_out |= gate is None
            if gate and (has_unsorted or aside.has_vacancies):
                db.touch_locked_rows(GATE, [gate[0]])
                aside = self._sort(lane, aside)
            if any(limits):
                if gate is None:
                    return None
                now = self.given_time or gate[2]
                allowance = Allowance(db, lane.channel, limits, gate[:2], now)
        if aside.has_sleepers_due:
            self.has_more_aside |= ordering.wake(db, lane, self.now)
            aside = ordering.look_aside(db, lane, self.now)
        rota = self.claimer.rotas[db.alias, lane]
        return Contest(self.due, lane, rota, allowance, aside.last_track, has_expired, self.columns)

    def _sort(self, lane: DeliveryQueue, aside: ordering.Aside) -> ordering.Aside:
        if aside.has_vacancies:
            ordering.fill_vacancies(self.db, lane.channel)
        self.has_more_aside |= ordering.sort(self.db, lane, at_leisure=self.at_leisure)
        return ordering.look_aside(self.db, lane, self.now)

    def take(self) -> list[ClaimedDelivery]:
        """Read candidates without locks, lock them, and check them again."""
        claimed: list[ClaimedDelivery] = []
        missed = [0]
        while (wanted := self.limit - len(claimed)) and self.ended < ENOUGH_ENDED:
            chosen = self.choose(wanted, (f"id NOT IN ({id_list(missed)})", ()))
            locked = self.lock([candidate.id for candidate, _ in chosen])
            alive = {row.id: row for row in self.end_hopeless([*filter(self.due.has, locked)])}
            rows = []
            for candidate, contest in chosen:
                contest.passed(candidate)
                if candidate.id in alive and contest.admit(candidate):
                    rows.append(alive[candidate.id])
                else:
                    missed.append(candidate.id)
            claimed += self.hold(rows)
            if len(rows) == len(chosen):
                break
        return claimed

    def choose(self, count: int, where: Statement) -> list[Choice]:
        """Each channel keeps its own order. Between channels, the oldest goes first."""
        if self.contests and not self.given_time:
            ready, times = self.due.host_is_ready()
            where = f"{where[0]} AND {ready}", [*where[1], *times]
        offers = [zip(c.candidates(count, where), repeat(c), strict=False) for c in self.contests]
        return list(islice(heapq.merge(*offers, key=lambda choice: choice[0][:2]), count))

    def lock(self, ids: Sequence[int]) -> list[DeliveryRow]:
        """The deliveries that are free."""
        # By primary key alone: on MySQL a locking range read locks more than it returns.
        columns = ", ".join(DeliveryRow._fields)
        rows = self.db.lock(DELIVERY, ids, columns, ("1 = 1", ()), wait=False)
        return [DeliveryRow._make(row) for row in rows]

    def end_hopeless(self, rows: Sequence[DeliveryRow]) -> list[DeliveryRow]:
        """End the rows that must not be sent again, and give the others."""
        others, stored = [], Delivery.objects.on(self.db)
        for row in rows:
            if row.interrupted_at:
                outcomes.end_unsent(self.db, stored.get(pk=row.id), "was cancelled", self.now)
            elif row.expires_at and read_time(row.expires_at) <= self.now:
                outcomes.end_unsent(self.db, stored.get(pk=row.id), "expired", self.now)
            elif row.status == DeliveryStatus.IN_FLIGHT and row.lost_claims + 1 >= MAX_LOST_CLAIMS:
                error = f"Lost its claim {MAX_LOST_CLAIMS} times running."
                outcomes.end(self.db, stored.get(pk=row.id), DeliveryStatus.DEAD, error, self.now)
            else:
                others.append(row)
        self.ended += len(rows) - len(others)
        return others

    def hold(
        self, rows: Sequence[DeliveryRow], digest: UUID | None = None
    ) -> list[ClaimedDelivery]:
        outbox, at, until = DeliveryStore(self.db), self.claim_time, self.claim_time + self.ttl
        rows = [self._taken_over(row) if row.claimed_by else row for row in rows]
        outbox.claim([row.id for row in rows], self.node_id, at, until, digest)
        recorder = telemetry()
        for row in rows if recorder.is_on else ():
            if not row.claim_count:
                recorder.waited((row.channel,), read_time(row.next_attempt_at))
        claimed_at, claim_expires_at = clock.for_project(at), clock.for_project(until)
        return [
            ClaimedDelivery(
                id=row.id,
                delivery_id=as_uuid(row.delivery_id),
                channel=row.channel,
                recipient=row.recipient,
                payload=loads(row.payload),
                idempotency_key=row.idempotency_key,
                digest_key=row.digest_key,
                digest_id=digest,
                attempts=row.attempts,
                created_at=clock.for_project(read_time(row.created_at)),
                expires_at=row.expires_at and clock.for_project(read_time(row.expires_at)),
                claimed_by=self.node_id,
                claimed_at=claimed_at,
                claim_expires_at=claim_expires_at,
                claim_count=row.claim_count + 1,
                carried=loads(row.carried) if row.carried else {},
                trace=row.trace,
                priority=row.priority,
                order_key=row.order_key,
                fairness_key=row.fairness_key,
                failures=loads(row.failures) if row.failures else (),
                _fields_set=row.fields_set and loads(row.fields_set),
                _database=self.db.alias,
            )
            for row in rows
        ]

    def _taken_over(self, row: DeliveryRow) -> DeliveryRow:
        cause = "Its claim expired. The worker died, hung or lost the database."
        earlier, started = loads(row.failures or "[]"), read_time(row.claimed_at)
        stored = failures.with_another(earlier, cause, row.claimed_by, started, self.now)
        DeliveryStore(self.db).lose_claim(row.id, stored)
        return row._replace(failures=stored)


def suspects(db: Database, records: Sequence[ClaimedDelivery]) -> set[int]:
    """The ids of those that have lost so many claims running that they may be killing workers."""
    ids = [r.id for r in records if r.claim_count - r.attempts > SUSPECT_AFTER]
    rows = Delivery.objects.on(db).filter(pk__in=ids, lost_claims__gte=SUSPECT_AFTER)
    return set(rows.values_list("pk", flat=True)) if ids else set()
