"""The sends that a worker has claimed: run them, extend their claims, and ack them.

Each channel has a pool that runs its sends, in threads or on the event loop. A pool only appends a
send to `finished`, or to `unstarted` if it is too late to start. Everything else, including every
ack and extension, is done in batches by the one thread that runs `sends.SendLoop`.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.connection_state import clean_up_connections
from django_actors.deliveries.ack import ack_many, extend_without_waiting, release, still_claimed
from django_actors.deliveries.lifecycle import (
    InterruptedClaims,
    interrupted_claims,
    known_to_workers,
)
from django_actors.deliveries.send import Send
from django_actors.logs import worker_logger as logger
from django_actors.records import ClaimedDelivery, Retry, Verdict
from django_actors.registry import Channel
from django_actors.registry.channels import MAX_THREADS
from django_actors.tenant_schemas import aliases_with_schemas
from django_actors.timing import clock
from django_actors.worker.event_loop import AsyncPool, EventLoop
from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import ThreadGroup

#: The most sends that a worker claims for one channel beyond the channel's `concurrency`.
MAX_CLAIMED_AHEAD = 1000
#: Seconds that an async send gets to clean up, after it has been cancelled at its time-out.
_CLEAN_UP_TIME = 1.0
#: Seconds between checks for interrupted sends. Only sends that have run this long cause a check.
_INTERRUPT_POLL_INTERVAL = 0.7


class InFlight:
    """The claims that one worker holds on one database, and the pools that run their sends."""

    def __init__(
        self, group: ThreadGroup, channels: Sequence[Channel], on_idle: Callable[[], None]
    ) -> None:
        self.group = group
        events = EventLoop(group)
        self.pools = {channel: self._pool(channel, events, on_idle) for channel in channels}
        #: Sends that have a verdict, and wait for their ack.
        self.finished: deque[Send] = deque()
        #: Sends that will not start, and wait for their claims to be given back.
        self.unstarted: deque[Send] = deque()
        #: Sends that passed their time-out. They are acked, but their threads cannot be stopped.
        self.abandoned: set[Send] = set()
        self.interrupted: InterruptedClaims = set()
        known_to_workers[group.alias, group.name] = self.interrupted
        self._extended_at = self._polled_interrupts_at = 0.0
        #: Claims that could not be extended, because another transaction had locked their rows.
        self._not_extended: list[ClaimedDelivery] = []
        group.running_job_checks.append(self._has_send_within_timeout)

    def _pool(self, channel: Channel, events: EventLoop, on_idle: Callable[[], None]) -> Pool[Send]:
        name, size = f"channel-{channel.name}", channel.concurrency
        options: dict[str, Any] = {"max_prefetch": MAX_CLAIMED_AHEAD, "idle_seconds": 1}
        options |= {"on_idle": on_idle, "may_start": self._may_start}
        # django-tenants keeps the current schema on the connection. Sends on the event loop share
        # a connection, so with django-tenants async sends get threads too.
        if channel.is_async and not aliases_with_schemas():
            return AsyncPool(events, name, self._asend, size=size, **options)
        size = min(size, MAX_THREADS)
        return Pool(self.group, name, self._send, size=size, **options)

    # Called by the pools

    def _may_start(self, send: Send) -> bool:
        """Return False, and have the claim given back, if the send is too late or was cancelled."""
        is_late = time.monotonic() > send.start_by
        if is_late or (self.interrupted and any(record.interrupted() for record in send.records)):
            self.unstarted.append(send)
            return False
        return True

    def _send(self, send: Send) -> None:
        send.run()
        self.finished.append(send)
        clean_up_connections()

    async def _asend(self, send: Send) -> None:
        await send.arun()
        self.finished.append(send)

    # Called by the thread group

    def _has_send_within_timeout(self) -> bool:
        """Return True if a send is running that a stopping worker should wait for."""
        return any(
            len(pool.running_for(0)) > len(pool.running_for(channel.timeout))
            for channel, pool in self.pools.items()
        )

    # Called by the loop

    def is_busy(self) -> bool:
        """Return True if any send is queued or running, apart from abandoned sends."""
        return bool(self.active_sends()) if self.abandoned else any(map(len, self.pools.values()))

    def active_sends(self) -> list[Send]:
        """Return the sends that are queued or running, apart from abandoned sends."""
        sends = self._sends_in_pools()
        # An abandoned send is forgotten once it has returned and been taken from `finished`.
        self.abandoned &= {*sends, *self.finished.copy()}
        return [send for send in sends if send not in self.abandoned]

    def _sends_in_pools(self) -> list[Send]:
        return [send for pool in self.pools.values() for send in pool.jobs()]

    def ack_finished(self, db: Database) -> list[Send]:
        """Ack the finished sends, and return the sends that are now done with.

        A project's open transaction may have locked a row. That row stays in `finished` for a later
        step, and delays no other ack. If the ack raises, all the sends stay in `finished`.
        """
        finished = list(self.finished.copy())
        pairs = [pair for send in finished if send not in self.abandoned for pair in send.acks()]
        locked = self._ack(db, pairs) if pairs else set()
        acked = []
        for send in finished:
            if remaining := locked and [record for record in send.records if record.id in locked]:
                send.records = remaining
                self.finished.append(send)
            else:
                acked.append(send)
            self.finished.popleft()
        return acked

    def _ack(self, db: Database, pairs: list[tuple[ClaimedDelivery, Verdict]]) -> set[int]:
        """Ack, and return the primary keys of the rows that were locked and must be acked later."""
        refused = ack_many(db, pairs, wait=self.group.stopping)
        locked = {record.id for record in still_claimed(db, refused)}
        for record in refused:
            if record.id not in locked:
                text = "The claim on delivery %s was lost before its ack."
                logger.warning(text, record.delivery_id)
        return locked

    def abandon_overdue(self, db: Database) -> None:
        """Ack each send that has passed its channel's time-out as a failed attempt.

        Stop the worker if such sends have blocked a channel's whole pool for `TURN_TIMEOUT` more.
        """
        for channel, pool in self.pools.items():
            late = pool.running_for(channel.timeout + (_CLEAN_UP_TIME if channel.is_async else 0))
            if overdue := [send for send in late if send not in self.abandoned]:
                locked = self._ack(
                    db, [(r, Retry(channel.timeout_error)) for r in records_of(overdue)]
                )
                self.abandoned.update(
                    send for send in overdue if locked.isdisjoint(r.id for r in send.records)
                )
                self.group.work_ended()
            if pool.is_stuck(channel.timeout + settings.TURN_TIMEOUT):
                what = "A thread" if isinstance(pool, AsyncPool) else "Every thread"
                self.group.stop(
                    f"{what} of the channel {channel.name!r} is stuck in a send.", by_stuck_job=True
                )

    def give_back_unstarted(self, db: Database, seconds: float) -> list[Send]:
        """Release and return the sends that may not start, or have been queued for `seconds`."""
        for pool in self.pools.values():
            self.unstarted.extend(pool.withdraw(seconds))
        if unstarted := list(self.unstarted.copy()):
            release(db, records_of(unstarted))
        # The sends are removed only now, so that the next step tries again if the release raises.
        for _ in unstarted:
            self.unstarted.popleft()
        return unstarted

    def extend_claims(self, db: Database, *, is_busy: bool) -> None:
        """Extend the claims of all sends that are not yet acked, three times per `CLAIM_TTL`."""
        now = time.monotonic()
        if not (is_busy or self.finished):
            self._extended_at, self._not_extended = now, []
            return
        is_time = now - self._extended_at >= settings.CLAIM_TTL / 3
        if is_time:
            records = records_of([*self.active_sends(), *self.finished.copy()])
        else:
            # Rows that were locked are tried at every step, to get ahead of a takeover.
            records = self._not_extended
        if records:
            ttl = clock.duration(settings.CLAIM_TTL, "CLAIM_TTL")
            self._not_extended = extend_without_waiting(db, records, ttl)
        if is_time:
            self._extended_at = now

    def poll_interrupts(self, db: Database) -> None:
        """Find the sends that `outbox.cancel` has asked to stop, and cancel the async sends.

        A sync send has to notice by itself, through `ClaimedDelivery.interrupted()`.
        """
        now = time.monotonic()
        if now - self._polled_interrupts_at < _INTERRUPT_POLL_INTERVAL:
            return
        self._polled_interrupts_at = now
        slow_channels = [
            channel.name
            for channel, pool in self.pools.items()
            if pool.running_for(_INTERRUPT_POLL_INTERVAL)
        ]
        new = interrupted_claims(db, slow_channels) - self.interrupted if slow_channels else set()
        if new or self.interrupted:
            send_by_claim = {
                (record.id, record.claim_count): send
                for send in self._sends_in_pools()
                for record in send.records
            }
            self.interrupted.update(new)
            self.interrupted.intersection_update(send_by_claim)
            for send in {send_by_claim[claim] for claim in new & send_by_claim.keys()}:
                send.cancel()


def records_of(sends: Sequence[Send]) -> list[ClaimedDelivery]:
    return [record for send in sends for record in send.records]
