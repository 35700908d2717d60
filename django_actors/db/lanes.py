"""Where deliveries wait, and when one is due."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from django_actors.carried import HASH_LENGTH
from django_actors.conf import settings
from django_actors.db.database import Database, Statement, adapt
from django_actors.db.fields import read_time
from django_actors.db.ranges import Range
from django_actors.db.rows import DELIVERY, PAUSED_CHANNEL, DeliveryRow
from django_actors.db.tracks import ASLEEP
from django_actors.records import DeliveryStatus

UNFINISHED = DeliveryStatus.PENDING.value, DeliveryStatus.IN_FLIGHT.value


class Lane(NamedTuple):
    """A channel's single deliveries, or its digests."""

    channel: str
    digested: bool
    #: Of these, only the pending ones that are past their `expires_at`.
    only_expired: bool = False

    def rows(self, status: str) -> Range:
        where = "status = %s AND channel = %s AND digested = %s AND next_attempt_at IS NOT NULL"
        return Range(DELIVERY, "next_attempt_at, id", where, (status, *self[:2]))


def pause_of(lane: Lane) -> Statement:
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

    def _rows(self, lane: Lane, status: str, operator: str) -> Range:
        sql, params = self._test(status, operator)
        return lane.rows(status).narrowed(sql, *params)

    def due(self, lane: Lane, status: str) -> Range:
        rows = self._rows(lane, status, "<=")
        return rows.narrowed("expires_at <= %s", self.now) if lane.only_expired else rows

    def rows(self, lane: Lane) -> list[Range]:
        return [self.due(lane, status) for status in UNFINISHED]

    def not_yet(self, lane: Lane, status: str) -> Range:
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
        names = [f"[{carrier.name}]" for carrier in settings.CARRY]
        others = f"SUBSTR(isolated_by, {HASH_LENGTH + 1})"
        for _ in names:
            others = f"REPLACE({others}, %s, '')"
        return f"(isolated_by IS NULL OR {others} = '')" if names else "isolated_by IS NULL", names

    def lanes(self, lanes: Sequence[Lane]) -> list[Lane]:
        """Those that may have something to claim, in one statement."""
        columns, params = [], []
        ours, names = self.has_carriers()
        for lane in lanes:
            pause = pause_of(lane)
            firsts = [rows.narrowed(ours, *names).select("id") for rows in self.rows(lane)]
            first = f"COALESCE({', '.join(f'({sql})' for sql, _ in firsts)})"
            columns.append(f"CASE WHEN ({pause[0]}) IS NULL THEN {first} END")
            params += [value for _, values in (pause, *firsts) for value in values]
        [found] = self.db.rows(f"SELECT {', '.join(columns)}", params)
        return [lane for lane, id_ in zip(lanes, found, strict=True) if id_ is not None]
