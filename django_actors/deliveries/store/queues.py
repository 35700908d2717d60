"""Where deliveries wait, and when one is due."""

from collections.abc import Sequence
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from django_actors.carried import HASH_LENGTH, active_carriers
from django_actors.db.database import Database
from django_actors.db.fields import read_time
from django_actors.db.ranges import Range
from django_actors.db.statements import SQL, Statement, adapt
from django_actors.db.tables import DELIVERY, PAUSED_CHANNEL
from django_actors.deliveries.store.positions import ASLEEP
from django_actors.deliveries.store.rows import DeliveryRow
from django_actors.records import DeliveryStatus
from django_actors.timing import clock

UNFINISHED = DeliveryStatus.PENDING.value, DeliveryStatus.IN_FLIGHT.value
_IN_ORDER = "next_attempt_at, id"


class DeliveryQueue(NamedTuple):
    """A channel's single deliveries, or its digests."""

    channel: str
    digested: bool
    #: Of these, only the pending ones that are past their `expires_at`.
    only_expired: bool = False

    def rows(self, status: str) -> Range:
        where = "status = %s AND channel = %s AND digested = %s AND next_attempt_at IS NOT NULL"
        return Range(DELIVERY, _IN_ORDER, where, (status, *self[:2]))


def pause_of(lane: DeliveryQueue) -> Statement:
    return f"SELECT id FROM {PAUSED_CHANNEL} WHERE channel = %s", [lane.channel]


class Due(NamedTuple):
    """A pending delivery is due at its next attempt, and one in flight once its claim expires."""

    db: Database
    now: datetime
    #: Hosts' clocks differ, so claims go by the database's. By default, as each statement finds it.
    claim_time: datetime | None = None

    def _test(self, status: str, operator: str = "<=") -> Statement:
        if status == DeliveryStatus.PENDING:
            return f"next_attempt_at {operator} %s", [adapt(self.now)]
        if self.claim_time is None:
            return f"claim_expires_at {operator} {self.db.NOW}", []
        return f"claim_expires_at {operator} %s", [adapt(self.claim_time)]

    def _rows(self, lane: DeliveryQueue, status: str, operator: str) -> Range:
        sql, params = self._test(status, operator)
        return lane.rows(status).narrowed(sql, *params)

    def due(self, lane: DeliveryQueue, status: str) -> Range:
        rows = self._rows(lane, status, "<=")
        return rows.narrowed("expires_at <= %s", self.now) if lane.only_expired else rows

    def rows(self, lane: DeliveryQueue) -> list[Range]:
        return [self.due(lane, status) for status in UNFINISHED]

    def not_yet(self, lane: DeliveryQueue, status: str) -> Range:
        return self._rows(lane, status, ">")

    def has(self, row: DeliveryRow) -> bool:
        """The same test, for a row that has been read. It needs a `claim_time`."""
        if row.status == DeliveryStatus.PENDING:
            return row.track <= ASLEEP and read_time(row.next_attempt_at) <= self.now
        expiry = row.claim_expires_at
        return bool(expiry and self.claim_time and read_time(expiry) <= self.claim_time)

    @staticmethod
    def has_carriers() -> Statement:
        """Whether this process has a row's isolating carriers."""
        names = [f"[{carrier.name}]" for carrier in active_carriers()]
        others = f"SUBSTR(isolated_by, {HASH_LENGTH + 1})"
        for _ in names:
            others = f"REPLACE({others}, %s, '')"
        return f"(isolated_by IS NULL OR {others} = '')" if names else "isolated_by IS NULL", names

    def host_is_ready(self) -> Statement:
        """Return a condition that leaves out rows which are due only by the database's clock.

        `clock.for_waking` says why. A row does not wait for the host's clock if the row has no
        `run_after`, has been claimed before, or could expire meanwhile.
        """
        host_time = clock.for_waking(self.now)
        if host_time == self.now:
            return "1 = 1", ()
        waits = (
            "next_attempt_at > %s AND next_attempt_at <= %s AND next_attempt_at > created_at "
            "AND claim_count = 0 AND (expires_at IS NULL OR expires_at > %s)"
        )
        longest_wait = self.now - host_time
        return f"NOT ({waits})", [*map(adapt, (host_time, self.now, self.now + longest_wait))]

    def lanes(self, lanes: Sequence[DeliveryQueue]) -> list[DeliveryQueue]:
        """Those that may have something to claim, in one statement."""
        if self.db.seeks_by_outer_row:
            # Planned once, however many lanes there are.
            first, params = self._first_due(SQL("column2"), SQL("column3"), SQL("column4"))
            listed = ", ".join(f"({number:d}, %s, %s, %s)" for number in range(len(lanes)))
            sql = f"SELECT ({first}) FROM (VALUES {listed}) lanes ORDER BY column1"
            found = [id_ for (id_,) in self.db.rows(sql, [*params, *chain(*lanes)])]
        else:
            each = [self._first_due(*(SQL("%s", value) for value in lane)) for lane in lanes]
            sql = f"SELECT {', '.join(first for first, _ in each)}"
            found = [*self.db.rows(sql, [value for _, params in each for value in params])[0]]
        return [lane for lane, id_ in zip(lanes, found, strict=True) if id_ is not None]

    def _first_due(self, channel: SQL, digested: SQL, only_expired: SQL) -> Statement:
        """An expression for the id of a due row of one lane, unless its channel is paused."""
        ours, names = self.has_carriers()
        ready, times = self.host_is_ready()
        lane = (
            f"channel = {channel.text} AND digested = {digested.text} "
            f"AND (NOT {only_expired.text} OR expires_at <= %s) AND {ours} AND {ready}"
        )
        values = *channel.params, *digested.params, *only_expired.params, self.now, *names, *times
        firsts = []
        for status in UNFINISHED:
            test, params = self._test(status)
            where = f"status = '{status}' AND {lane} AND next_attempt_at IS NOT NULL AND {test}"
            source = self.db.by_index(DELIVERY, "actors_delivery_queue")
            firsts.append(Range(source, _IN_ORDER, where, (*values, *params)).select("id"))
        paused = f"SELECT id FROM {PAUSED_CHANNEL} WHERE channel = {channel.text}"
        first = f"COALESCE({', '.join(f'({sql})' for sql, _ in firsts)})"
        params = [*channel.params, *(value for _, values in firsts for value in values)]
        return f"CASE WHEN ({paused}) IS NULL THEN {first} END", params
