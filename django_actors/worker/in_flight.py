"""Look after the claims that a worker holds on one database: extend them, or give them back.

A *claim* reserves a delivery for this worker until an expiry, a *send* is the call of the channel's
function, and an *ack* (`acks.py`) stores the send's verdict. The sends run in `channel_pools.py`.
Everything here is done in batches, by the thread that runs `sends.SendLoop`. Another thread
extends the claims if that loop is held up.

A send keeps its claim for as long as its code runs, even past its time-out. So it also keeps its
order key and its slot under `max_in_flight`, and never overlaps its own retry.
"""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from django.db import Error, connections

from django_actors.conf import settings
from django_actors.db import Busy, Database
from django_actors.deliveries import held_claims
from django_actors.deliveries.lifecycle import interrupted_claims
from django_actors.deliveries.outcomes import name_of
from django_actors.deliveries.running import claim_key
from django_actors.deliveries.send import Send
from django_actors.exceptions import ActorBusy
from django_actors.logs import worker_logger as logger
from django_actors.records import ClaimedDelivery
from django_actors.worker.channel_pools import ChannelPools
from django_actors.worker.process_executor import KILL_AFTER
from django_actors.worker.thread_group import ThreadGroup, worker_database

#: Seconds between checks for cancelled sends. Only sends that have run this long cause a check.
_INTERRUPT_POLL_INTERVAL = 0.7
#: Seconds by which the loop may be late with extending the claims, before another thread does so.
_LATE_AFTER = 0.5
#: Seconds between checks for sends that have passed their time-out.
_TIMEOUT_CHECK_INTERVAL = 0.25


class InFlight:
    """The claimed sends of one worker on one database. All times are `time.monotonic()`."""

    def __init__(self, group: ThreadGroup, pools: ChannelPools) -> None:
        self.group, self.pools = group, pools
        #: Sends in the worker process itself that are so far past their time-out that the worker no
        #: longer waits for them. Only the end of the process can stop them.
        self._stuck: set[Send] = set()
        #: The running sends that are past their time-out, and whose rows say so.
        self._recorded_overruns: set[Send] = set()
        self._extended_at = self._polled_interrupts_at = self._checked_timeouts_at = 0.0
        self.has_closed = threading.Event()
        #: Claims that could not be extended, because another transaction had locked their rows.
        self._not_extended: list[ClaimedDelivery] = []
        group.running_job_listers.append(self._describe_running_sends)

    def is_busy(self) -> bool:
        """Return True if any send is queued or running, apart from stuck sends."""
        if self._stuck:
            return any(send not in self._stuck for send in self.pools.sends())
        # Another thread may be moving a send between its pool and `awaiting_children`, in either
        # direction. Reading that set both before and after the pools cannot miss the send.
        pools, awaiting = self.pools.by_channel.values(), self.pools.awaiting_children
        return bool(awaiting) or any(map(len, pools)) or bool(awaiting)

    def _describe_running_sends(self) -> list[str]:
        running = self.pools.running_for(0)
        return [name_of(send.records[0]) for send in running if send not in self._stuck]

    def give_back_unstarted(self, db: Database, seconds: float) -> list[Send]:
        """Release and return the sends that may not start, or have been queued for `seconds`."""
        queue = self.pools.unstarted
        for pool in self.pools.by_channel.values():
            queue.extend(pool.withdraw(seconds))
        if unstarted := list(queue.copy()):
            held_claims.release(db, records_of(unstarted))
        # The sends are removed only now, so that the next step tries again if the release raises.
        for _ in unstarted:
            queue.popleft()
        return unstarted

    def extend_claims(self, db: Database, *, is_busy: bool) -> None:
        """Extend the claims of all sends that are not yet acked, well before they expire."""
        now, process = time.monotonic(), self.group.process
        if not (is_busy or self.pools.finished):
            self._extended_at, self._not_extended = now, []
            return
        is_time = now - self._extended_at >= process.claim_extension_interval
        if is_time:
            records = records_of([*self.pools.sends(), *self.pools.finished.copy()])
        else:
            # Rows that were locked are tried at every step, to get ahead of a takeover.
            records = self._not_extended
        if records:
            ttl = timedelta(seconds=process.claim_ttl)
            self._not_extended = held_claims.extend_without_waiting(db, records, ttl)
        if is_time:
            self._extended_at = now

    def extend_claims_if_loop_is_late(self) -> None:
        """Extend the claims whenever the loop's thread has not, until `has_closed` is set.

        This needs a thread of its own. The loop runs the project's signal receivers and log
        handlers, and a slow one must not cost the running sends their claims.
        """
        while not self.has_closed.wait(_LATE_AFTER):
            due_at = self._extended_at + self.group.process.claim_extension_interval
            is_late = time.monotonic() > due_at + _LATE_AFTER and not self.group.failure
            if is_late and self.pools.sends():
                with suppress(Busy, ActorBusy, Error):
                    self.extend_claims(worker_database(), is_busy=True)
            # The loop is rarely late, so this thread keeps no connection.
            connections.close_all()

    def check_timeouts(self, db: Database) -> None:
        """Record which sends have passed their time-out, and retire the process if one is stuck.

        A send in a child process is never stuck, because `process_executor.py` kills the child.
        """
        now = time.monotonic()
        if now - self._checked_timeouts_at < _TIMEOUT_CHECK_INTERVAL:
            return
        self._checked_timeouts_at = now
        overdue = [send for send in self.pools.running_for(0) if send.deadline < now]
        allowed = settings.TURN_TIMEOUT
        if self.group.stopping:
            allowed = min(allowed, KILL_AFTER)
        in_this_process = (send for send in overdue if not send.is_in_child)
        self._stuck = {send for send in in_this_process if send.deadline + allowed < now}
        for send in self._stuck:
            self.group.process.retire(
                f"{name_of(send.records[0])} is stuck in a send, {allowed:g} s after its timeout, "
                "and a thread cannot be stopped."
            )
        self._recorded_overruns.intersection_update(overdue)
        if new := [send for send in overdue if send not in self._recorded_overruns]:
            skipped = held_claims.still_claimed(
                db, held_claims.record_time_outs(db, records_of(new))
            )
            locked = {record.id for record in skipped}
            for send in new:
                if send.records[0].id not in locked:
                    self._recorded_overruns.add(send)
                    text = "%s has passed its timeout of %g s, and is still running."
                    logger.warning(text, name_of(send.records[0]), send.options.timeout)

    def poll_interrupts(self, db: Database) -> None:
        """Interrupt the sends that have been cancelled, and those that another worker has taken."""
        now = time.monotonic()
        if now - self._polled_interrupts_at < _INTERRUPT_POLL_INTERVAL:
            return
        self._polled_interrupts_at = now
        slow = self.pools.running_for(_INTERRUPT_POLL_INTERVAL)
        if not slow:
            return
        if cancelled := interrupted_claims(db, {send.channel.name for send in slow}):
            for send in self.pools.sends():
                if any((record.id, record.claim_count) in cancelled for record in send.records):
                    send.interrupt()
        # Only a send in a child process can be stopped, so only those are worth the query.
        if in_children := [send for send in slow if send.is_in_child]:
            firsts = [send.records[0] for send in in_children]
            lost = {claim_key(record) for record in held_claims.taken_over(db, firsts)}
            for send in in_children:
                send.has_lost_claim |= claim_key(send.records[0]) in lost


def records_of(sends: Sequence[Send]) -> list[ClaimedDelivery]:
    return [record for send in sends for record in send.records]
