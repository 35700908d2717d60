"""The sends that a worker holds claims for: it runs them, keeps them alive, and acks them."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.connection_state import close_old_connections
from django_actors.deliveries.ack import ack_many, extend_free, release, still_held
from django_actors.deliveries.interrupted import Interrupted, heard, interrupted_claims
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

MOST_AHEAD = 1000
#: An async send that has been cancelled gets this long to wind up.
_WINDING_UP = 1.0
#: While any send has run this long, the worker asks this often whether it should stop.
_ASK_EVERY = 0.7


class InFlight:
    def __init__(
        self, group: ThreadGroup, channels: Sequence[Channel], on_idle: Callable[[], None]
    ) -> None:
        self.group = group
        events = EventLoop(group)
        self.pools = {channel: self._pool(channel, events, on_idle) for channel in channels}
        self.finished: deque[Send] = deque()
        #: To be given back.
        self.unstarted: deque[Send] = deque()
        #: Sends that passed their time-out. They are acked, but their threads cannot be stopped.
        self.abandoned: set[Send] = set()
        self.interrupted: Interrupted = set()
        heard[group.alias, group.name] = self.interrupted
        self._extended_at = self._asked_at = 0.0
        self._passed_over: list[ClaimedDelivery] = []
        group.at_work.append(self._is_sending)

    def _pool(self, channel: Channel, events: EventLoop, on_idle: Callable[[], None]) -> Pool[Send]:
        name, size = f"channel-{channel.name}", channel.concurrency
        options: dict[str, Any] = {"most_ahead": MOST_AHEAD, "keep_connections": 1}
        options |= {"on_idle": on_idle, "may_start": self._may_start}
        # django-tenants keeps a send's schema on its connection, which no two may then share.
        if channel.is_async and not aliases_with_schemas():
            return AsyncPool(events, name, self._asend, size=size, **options)
        size = min(size, MAX_THREADS)
        return Pool(self.group, name, self._send, size=size, **options)

    def _send(self, send: Send) -> None:
        send.run()
        self.finished.append(send)
        close_old_connections()

    async def _asend(self, send: Send) -> None:
        await send.arun()
        self.finished.append(send)

    def _may_start(self, send: Send) -> bool:
        if time.monotonic() > send.start_by or (self.interrupted and self._is_interrupted(send)):
            self.unstarted.append(send)
            return False
        return True

    def _is_interrupted(self, send: Send) -> bool:
        return any(record.interrupted() for record in send.records)

    def _is_sending(self) -> bool:
        pools = self.pools.items()
        return any(len(p.running_for(0)) > len(p.running_for(c.timeout)) for c, p in pools)

    def is_busy(self) -> bool:
        return bool(self.held()) if self.abandoned else any(map(len, self.pools.values()))

    def held(self) -> list[Send]:
        sends = self._jobs()
        self.abandoned &= {*sends, *self.finished.copy()}
        return [send for send in sends if send not in self.abandoned]

    def _jobs(self) -> list[Send]:
        return [send for pool in self.pools.values() for send in pool.jobs()]

    def ack_finished(self, db: Database) -> list[Send]:
        """A project's open transaction may have a row locked. Only that row's ack waits for it."""
        finished = list(self.finished.copy())
        pairs = [pair for send in finished if send not in self.abandoned for pair in send.acks()]
        locked = self._ack(db, pairs) if pairs else set()
        acked = []
        for send in finished:
            if left := locked and [record for record in send.records if record.id in locked]:
                send.records = left
                self.finished.append(send)
            else:
                acked.append(send)
            self.finished.popleft()
        return acked

    def _ack(self, db: Database, pairs: list[tuple[ClaimedDelivery, Verdict]]) -> set[int]:
        """Gives the ids of those that are locked, and must be acked later."""
        refused = ack_many(db, pairs, wait=self.group.stopping)
        locked = {record.id for record in still_held(db, refused)} if refused else set()
        for claimed in refused:
            if claimed.id not in locked:
                text = "The claim on delivery %s was lost before its ack."
                logger.warning(text, claimed.delivery_id)
        return locked

    def abandon_overdue(self, db: Database) -> None:
        for channel, pool in self.pools.items():
            late = pool.running_for(channel.timeout + _WINDING_UP * channel.is_async)
            if overdue := [send for send in late if send not in self.abandoned]:
                locked = self._ack(db, [(r, Retry(channel.too_late)) for r in records_of(overdue)])
                self.abandoned.update(
                    s for s in overdue if locked.isdisjoint(r.id for r in s.records)
                )
                self.group.work_ended()
            if pool.is_stuck(channel.timeout + settings.TURN_TIMEOUT):
                what = "A thread" if isinstance(pool, AsyncPool) else "Every thread"
                self.group.stop(
                    f"{what} of the channel {channel.name!r} is stuck in a send.", by_stuck_job=True
                )

    def give_back(self, db: Database, waited: float) -> list[Send]:
        for pool in self.pools.values():
            self.unstarted.extend(pool.withdraw(waited))
        if unstarted := list(self.unstarted.copy()):
            release(db, records_of(unstarted))
        for _ in unstarted:
            self.unstarted.popleft()
        return unstarted

    def keep_alive(self, db: Database, *, busy: bool) -> None:
        now = time.monotonic()
        if not (busy or self.finished):
            self._extended_at, self._passed_over = now, []
            return
        # Those that were locked are tried at every step, so as to come before a takeover.
        is_time = now - self._extended_at >= settings.CLAIM_TTL / 3
        due = records_of([*self.held(), *self.finished.copy()]) if is_time else self._passed_over
        if due:
            self._passed_over = extend_free(
                db, due, clock.duration(settings.CLAIM_TTL, "CLAIM_TTL")
            )
        if is_time:
            self._extended_at = now

    def hear_interrupts(self, db: Database) -> None:
        now = time.monotonic()
        if now - self._asked_at < _ASK_EVERY:
            return
        self._asked_at = now
        slow = [c.name for c, pool in self.pools.items() if pool.running_for(_ASK_EVERY)]
        new = interrupted_claims(db, slow) - self.interrupted if slow else set()
        if new or self.interrupted:
            sends = {(r.id, r.claim_count): send for send in self._jobs() for r in send.records}
            self.interrupted.update(new)
            self.interrupted.intersection_update(sends)
            for send in {sends[claim] for claim in new & sends.keys()}:
                send.cancel()


def records_of(sends: Sequence[Send]) -> list[ClaimedDelivery]:
    return [record for send in sends for record in send.records]
