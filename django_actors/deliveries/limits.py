"""A claim's budget: how many sends a channel's `rate`, `rate_per_key` and `max_in_flight` allow.

A channel is a named function that sends deliveries, the rows of the outbox. In this module a
"claim" is one transaction of `deliveries.claim`, in which a worker takes many sends. Each send that
it takes gets a "lease" (the columns `claimed_*` and `claim_expires_at`), and is then in flight.
Taking a send whose lease has expired is a "takeover".

The limits hold over all workers, so a claim makes a `Budget` only while it holds the channel lock.
That is the lock on the row in which the channel's use of its rate is stored (model `Gate`, see
`store.rate_limits`). The claim counts each send that it takes as a "start", and saves the counts in
its own transaction.

`rate_per_key` applies to each fairness key, a label such as a customer's id. A key is passed here
as a `position`: the number by which a queue is sorted, which contains a hash of the key
(`store.positions`). Times of type `int` are nanoseconds since 1970, as in `timing.rates`.
"""

from collections.abc import Iterable
from datetime import datetime

from django_actors.db import Database
from django_actors.deliveries.store import positions, rate_limits
from django_actors.deliveries.store.rate_limits import ChannelLock, RateLimitRow, sends_in_flight
from django_actors.models.deliveries import Gate
from django_actors.registry.channels import Limits
from django_actors.timing.rates import Rate, nanoseconds

#: The number of sends that is allowed where no limit applies.
_UNLIMITED = 1 << 30


class _RateCounter:
    """Counts one claim's starts against the rate of a channel or of one fairness key.

    A rate schedules starts at even intervals. A claim may take the starts whose time has come.
    """

    def __init__(self, rate: Rate, now: int, row: RateLimitRow) -> None:
        self.rate, self.row_id = rate, row.id
        self.first_start = rate.next_start(row.last_start, now)
        self.left = rate.starts_due(row.last_start, now)
        self.taken = 0

    def take(self) -> None:
        self.left -= 1
        self.taken += 1

    @property
    def next_start(self) -> int:
        return self.first_start + self.taken * self.rate.interval

    def updated_row(self) -> RateLimitRow:
        """Return the row to store, with the scheduled time of the last start that was taken."""
        return RateLimitRow(self.row_id, last_start=self.next_start - self.rate.interval)


class Budget:
    """The sends that one claim may still take on one channel."""

    def __init__(
        self, db: Database, channel: str, limits: Limits, lock: ChannelLock, now: datetime
    ) -> None:
        self._db, self._channel, self._limits, self._lock = db, channel, limits, lock
        self._now = nanoseconds(now)
        own_row = RateLimitRow(lock.row_id, lock.last_start)
        self._channel_rate = _RateCounter(limits.rate, self._now, own_row) if limits.rate else None
        #: By the hash of the fairness key.
        self._key_rates: dict[int, _RateCounter] = {}
        self._has_taken = False
        self._slots_for_pending = self._slots_for_takeovers = _UNLIMITED
        if limits.max_in_flight:
            # A slot is room for one send under `max_in_flight`. The holder of an expired lease may
            # still be sending, and may yet extend the lease. So only a takeover can use that slot.
            total, unexpired = sends_in_flight(db, channel, now)
            self._slots_for_pending = limits.max_in_flight - total
            self._slots_for_takeovers = limits.max_in_flight - unexpired

    def left(self, *, takeovers: bool = False) -> int:
        """Return how many pending sends, or takeovers, `rate` and `max_in_flight` still allow."""
        slots = self._slots_for_takeovers if takeovers else self._slots_for_pending
        return max(0, min(slots, self._channel_rate.left if self._channel_rate else _UNLIMITED))

    def load_keys(self, key_positions: Iterable[int]) -> None:
        """Read the rate-limit rows of these fairness keys, if the channel has a `rate_per_key`."""
        rate = self._limits.rate_per_key
        if not rate:
            return
        unread = {positions.key_hash_in(each) for each in key_positions} - self._key_rates.keys()
        if unread:
            stored = rate_limits.rows_of_keys(self._db, self._channel, [*unread])
            for key_hash in unread:
                row = stored.get(key_hash, RateLimitRow())
                self._key_rates[key_hash] = _RateCounter(rate, self._now, row)

    def left_for_key(self, position: int) -> int:
        """Return how many sends `rate_per_key` still allows a key that `load_keys` has read."""
        if not self._limits.rate_per_key:
            return _UNLIMITED
        return self._key_rates[positions.key_hash_in(position)].left

    def take(self, position: int, *, is_takeover: bool) -> bool:
        """Count one start and return True, or return False if a limit forbids it."""
        if not (self.left(takeovers=is_takeover) and self.left_for_key(position)):
            return False
        self._has_taken = True
        self._slots_for_takeovers -= 1
        if not is_takeover:
            self._slots_for_pending -= 1
        for counter in self._channel_rate, self._key_rates.get(positions.key_hash_in(position)):
            if counter:
                counter.take()
        return True

    def save(self) -> None:
        """Store the starts that were taken."""
        if self._has_taken:
            # On a Galera cluster, this makes a simultaneous claim on another node conflict.
            rate_limits.touch_channel_lock(self._db, self._lock)
        # The channel's own row is stored under `WHOLE_CHANNEL`, in place of a key's hash.
        counters = {Gate.WHOLE_CHANNEL: self._channel_rate, **self._key_rates}
        rows = {key: each.updated_row() for key, each in counters.items() if each and each.taken}
        rate_limits.save(self._db, self._channel, rows)

    def seconds_to_next_start(self) -> float | None:
        """Return the wait until a used-up rate allows a start, or None if no rate is used up."""
        if self._channel_rate and not self._channel_rate.left:
            used_up = [self._channel_rate]
        else:
            used_up = [counter for counter in self._key_rates.values() if not counter.left]
        if not used_up:
            return None
        return (min(counter.next_start for counter in used_up) - self._now) / 1e9
