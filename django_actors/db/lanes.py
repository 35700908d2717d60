"""Where deliveries wait, and when one is due."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from django_actors.carried import HASH_LENGTH
from django_actors.conf import settings
from django_actors.db.database import Database, Statement, adapt
from django_actors.db.ranges import Range
from django_actors.db.rows import DELIVERY, PAUSED_CHANNEL
from django_actors.records import DeliveryStatus

UNFINISHED = DeliveryStatus.PENDING.value, DeliveryStatus.IN_FLIGHT.value


class Lane(NamedTuple):
    """A channel's single deliveries, or its digests."""

    channel: str
    digested: bool

    def rows(self, status: str) -> Range:
        where = "status = %s AND channel = %s AND digested = %s AND next_attempt_at IS NOT NULL"
        return Range(DELIVERY, "next_attempt_at, id", where, (status, *self))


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

    def rows(self, lane: Lane) -> list[Range]:
        return [self._rows(lane, status, "<=") for status in UNFINISHED]

    def claimable(self, lane: Lane) -> list[Range]:
        """Those of the due rows whose isolating carriers this process has."""
        names = [f"[{carrier.name}]" for carrier in settings.CARRY]
        others = f"SUBSTR(isolated_by, {HASH_LENGTH + 1})"
        for _ in names:
            others = f"REPLACE({others}, %s, '')"
        has_all = f"(isolated_by IS NULL OR {others} = '')" if names else "isolated_by IS NULL"
        return [rows.narrowed(has_all, *names) for rows in self.rows(lane)]

    def not_yet(self, lane: Lane, status: str) -> Range:
        return self._rows(lane, status, ">")

    def column(self) -> Statement:
        """Whether a row is due, for reading with it."""
        tests = {status: self._test(status) for status in UNFINISHED}
        cases = " ".join(f"WHEN '{status}' THEN {sql}" for status, (sql, _) in tests.items())
        return f"CASE status {cases} END", [p for _, params in tests.values() for p in params]

    def lanes(self, lanes: Sequence[Lane]) -> list[Lane]:
        """Those that have something to claim, in one statement."""
        columns, params = [], []
        for lane in lanes:
            firsts = [rows.select("id") for rows in self.claimable(lane)]
            columns.append(
                f"CASE WHEN (SELECT id FROM {PAUSED_CHANNEL} WHERE channel = %s) IS NULL "
                f"THEN COALESCE({', '.join(f'({sql})' for sql, _ in firsts)}) END"
            )
            params += [lane.channel, *(value for _, values in firsts for value in values)]
        [found] = self.db.rows(f"SELECT {', '.join(columns)}", params)
        return [lane for lane, id_ in zip(lanes, found, strict=True) if id_ is not None]
