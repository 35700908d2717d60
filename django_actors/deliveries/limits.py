"""What a channel's rates and its cap leave for one claim, which holds the channel's gate."""

import math
from collections.abc import Iterable
from datetime import datetime

from django_actors.db import Database
from django_actors.db.fields import read_time
from django_actors.db.statements import adapt, by_id_cases, id_list
from django_actors.db.tables import DELIVERY, GATE
from django_actors.deliveries.store import positions
from django_actors.models.gate import Gate
from django_actors.registry.channels import Limits
from django_actors.timing.rates import Rate, nanoseconds

#: A worker that freezes with a gate locked keeps it no longer than this many seconds.
LONGEST_HOLD = 5
_PLENTY = 1 << 30


class Bucket:
    """One row of the gates' table, under one rate."""

    def __init__(self, rate: Rate, now: int, id_: int | None = None, last_start: int = 0) -> None:
        self.rate, self.id, self.taken = rate, id_, 0
        self.first = rate.next_start(last_start, now)
        self.left = rate.starts_due(last_start, now)

    def take(self) -> None:
        self.left, self.taken = self.left - 1, self.taken + 1

    @property
    def next_start(self) -> int:
        return self.first + self.taken * self.rate.interval

    @property
    def last_start(self) -> int:
        return self.next_start - self.rate.interval


def lock_gate(db: Database, channel: str) -> tuple[int, int, datetime] | None:
    """Its id, its last start and the time. None if another claim has it."""
    row = f"{GATE} WHERE channel = %s AND share = {Gate.WHOLE_CHANNEL:d}"
    if db.idle_limit:
        db.limit_transaction(min(db.idle_limit, LONGEST_HOLD))
    locking = f"SELECT id, last_start, {db.NOW} FROM {row} {db.SKIP_LOCKED}"
    found = db.rows(locking, [channel])
    if not (found or db.rows(f"SELECT id FROM {row}", [channel])):
        columns = {"channel": channel, "share": Gate.WHOLE_CHANNEL, "last_start": 0}
        db.insert(GATE, columns, unique=True)
        found = db.rows(locking, [channel])
    return (found[0][0], found[0][1], read_time(found[0][2])) if found else None


def sends_in_flight(db: Database, channel: str, claim_time: datetime) -> tuple[int, int]:
    """All of them, and those whose claim is live. A digest is one."""
    [(total, live)] = db.rows(
        "SELECT COUNT(DISTINCT send), COUNT(DISTINCT CASE WHEN expires > %s THEN send END) FROM ("
        "SELECT COALESCE(digest_id, delivery_id) AS send, claim_expires_at AS expires "
        f"FROM {DELIVERY} WHERE status = 'in_flight' AND channel = %s "
        "AND next_attempt_at IS NOT NULL "
        f"ORDER BY digested, next_attempt_at {db.first_rows(_PLENTY)}) sends",
        [adapt(claim_time), channel],
    )
    return total, live


class Allowance:
    def __init__(
        self, db: Database, channel: str, limits: Limits, gate: tuple[int, int], now: datetime
    ) -> None:
        self.db, self.channel, self.limits, self.now = db, channel, limits, nanoseconds(now)
        self._whole = limits.rate and Bucket(limits.rate, self.now, *gate)
        self._keys: dict[int, Bucket] = {}
        self._gate_id, self._has_taken = gate[0], False
        self._new_slots = self._slots = _PLENTY
        if limits.max_in_flight:
            # An expired claim keeps its slot for whoever takes it over, as it may yet be extended.
            total, live = sends_in_flight(db, channel, now)
            self._new_slots = limits.max_in_flight - total
            self._slots = limits.max_in_flight - live

    def left(self, *, takeovers: bool = False) -> int:
        slots = self._slots if takeovers else self._new_slots
        return max(0, min(slots, self._whole.left if self._whole else _PLENTY))

    def read_keys(self, on_tracks: Iterable[int]) -> None:
        rate = self.limits.rate_per_key
        if rate and (
            shares := [*{track % positions.SHARES for track in on_tracks} - {*self._keys}]
        ):
            rows = f"{GATE} WHERE channel = %s AND share IN ({id_list(shares)})"
            found = self.db.rows(f"SELECT share, id, last_start FROM {rows}", [self.channel])
            stored = {share: row for share, *row in found}
            self._keys |= {s: Bucket(rate, self.now, *stored.get(s, ())) for s in shares}

    def left_for(self, track: int) -> int:
        """Of a key that has been read."""
        return self._keys[track % positions.SHARES].left if self.limits.rate_per_key else _PLENTY

    def take(self, track: int, *, is_takeover: bool) -> bool:
        """Count one start, if it is allowed."""
        if not (self.left(takeovers=is_takeover) and self.left_for(track)):
            return False
        self._slots, self._new_slots = self._slots - 1, self._new_slots - (not is_takeover)
        self._has_taken = True
        for bucket in self._whole, self._keys.get(track % positions.SHARES):
            if bucket:
                bucket.take()
        return True

    def save(self) -> None:
        if self._has_taken:
            self.db.touch_locked_rows(GATE, [self._gate_id])
        buckets = {Gate.WHOLE_CHANNEL: self._whole, **self._keys}
        used = {share: bucket for share, bucket in buckets.items() if bucket and bucket.taken}
        stored = {bucket.id: bucket.last_start for bucket in used.values() if bucket.id}
        self.db.update(GATE, [*stored], {"last_start": by_id_cases(stored)})
        new = [
            {"channel": self.channel, "share": share, "last_start": bucket.last_start}
            for share, bucket in used.items()
            if not bucket.id
        ]
        self.db.insert_many(GATE, new)

    def wait(self) -> float | None:
        """Seconds until a rate that has been used up allows another start."""
        buckets = [self._whole] if self._whole and not self._whole.left else self._keys.values()
        soonest = min((b.next_start for b in buckets if not b.left), default=math.inf)
        return None if soonest == math.inf else (soonest - self.now) / 1e9
