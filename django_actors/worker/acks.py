"""Ack a worker's finished sends on one database, many in one transaction.

A *claim* reserves a delivery for this worker, a *send* is the call of the channel's function, and
an *ack* stores the send's verdict. A send stays in `ChannelPools.finished` until its ack is done.

The thread of `sends.SendLoop` normally acks between its claims. While it works through a backlog,
it hands each large ack to a second thread, so that the database stores verdicts during the next
claim. There is only one ack at a time. All times are `time.monotonic()`.
"""

import time
from collections.abc import Callable, Sequence

from django.db import Error

from django_actors.db import Database
from django_actors.db.connection_state import clean_up_connections
from django_actors.deliveries import ack, held_claims
from django_actors.deliveries.send import Send
from django_actors.exceptions import ActorBusy
from django_actors.logs import worker_logger as logger
from django_actors.records import ClaimedDelivery
from django_actors.worker.channel_pools import ChannelPools
from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import ThreadGroup, worker_database

#: Seconds between acks while the channels have a backlog, so that more sends share a commit. An ack
#: that takes longer than this also holds back further claims.
_INTERVAL_IN_BACKLOG = 0.1
#: This many finished sends wait for no more, since sharing their commit would save little.
_MAX_SENDS_WAITING = 500
#: An ack of fewer sends is too short to be worth the second thread and its connection.
_MIN_SENDS_HANDED_OVER = 50
#: Seconds for which the loop's thread does every ack, after the second thread has failed.
_PAUSE_AFTER_FAILURE = 5.0


class Acks:
    """The acks of one `SendLoop`, whose thread alone calls the public methods.

    `on_acked` is called on that thread, after each ack, with the sends that are done with. `wake`
    must make the loop take a step.
    """

    def __init__(
        self,
        group: ThreadGroup,
        pools: ChannelPools,
        on_acked: Callable[[Sequence[Send]], None],
        wake: Callable[[], None],
    ) -> None:
        self._group, self._pools, self._on_acked = group, pools, on_acked
        self.second_thread = Pool(
            group, "acks", self._store_aside, size=1, max_prefetch=1, idle_seconds=1, on_idle=wake
        )
        #: When the latest ack began.
        self._began_at = 0.0
        #: The sends of an ack that has committed, and the records that it could not write, until
        #: the loop has acted on them.
        self._stored: tuple[Sequence[Send], list[ClaimedDelivery]] | None = None
        #: Until then no ack is handed to the second thread.
        self._paused_until = 0.0

    @property
    def are_late(self) -> bool:
        """True if no more should be claimed, since a crash repeats each send that has no ack."""
        return bool(self.second_thread) and not self._is_within_interval()

    def ack_finished(self, db: Database, *, has_backlog: bool, is_busy: bool) -> None:
        """Ack the finished sends, unless they can wait. If that raises, they stay in `finished`.

        `is_busy` says that other sends are queued or running.
        """
        if self.second_thread:
            return
        self._remove_acked(db)
        finished, is_stopping = list(self._pools.finished.copy()), self._group.stopping
        is_large = len(finished) >= _MAX_SENDS_WAITING
        may_wait = self._is_within_interval() and not (is_stopping or is_large)
        if not finished or (may_wait and all(map(self._can_wait, finished))):
            return
        self._began_at = time.monotonic()
        is_paused = self._began_at < self._paused_until
        can_hand_over = not (is_stopping or db.has_single_writer or is_paused)
        is_worth_it = has_backlog and len(finished) >= _MIN_SENDS_HANDED_OVER
        if is_worth_it and can_hand_over and not any(map(may_unblock_another, finished)):
            self.second_thread.add([finished])
        else:
            self._store(db, finished, wait=is_stopping and not is_busy)
            self._remove_acked(db)

    def _is_within_interval(self) -> bool:
        return time.monotonic() < self._began_at + _INTERVAL_IN_BACKLOG

    def _can_wait(self, send: Send) -> bool:
        """Return True if the send's channel has a backlog, which the ack would not speed up."""
        return self._pools.by_channel[send.channel].queued > 0 and not may_unblock_another(send)

    def _store(self, db: Database, sends: Sequence[Send], *, wait: bool) -> None:
        pairs = [pair for send in sends for pair in send.acks()]
        self._stored = sends, ack.ack_many(db, pairs, wait=wait)

    def _store_aside(self, sends: Sequence[Send]) -> None:
        """Ack on the second thread, or leave the sends to the loop's thread if that fails.

        The server may refuse this thread's connection, which the worker can do without. The loop's
        thread meets any other lasting error again, and raises it.
        """
        db = worker_database()
        with self._group.under_watchdog("Its thread for acks"):
            try:
                self._store(db, sends, wait=False)
            except (ActorBusy, Error):
                self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE
            clean_up_connections()

    def _remove_acked(self, db: Database) -> None:
        """Take the sends of a committed ack out of `finished`.

        A project's open transaction may have locked a row. That row stays in `finished` for a later
        ack, and delays no other.
        """
        if not self._stored:
            return
        (sends, refused), queue, acked = self._stored, self._pools.finished, []
        locked = _locked_among(db, refused)
        self._stored, record_count = None, sum(len(send.records) for send in sends)
        for send in sends:
            if remaining := locked and [record for record in send.records if record.id in locked]:
                send.records = remaining
                queue.append(send)
            else:
                acked.append(send)
            queue.popleft()
        # A digest's ack may have ended some of its rows, although others were locked.
        if len(locked) < record_count:
            self._on_acked(acked)


def _locked_among(db: Database, refused: Sequence[ClaimedDelivery]) -> set[int]:
    """Return the primary keys of the rows that an ack skipped as locked, and log the rest."""
    locked = {record.id for record in held_claims.still_claimed(db, refused)}
    for record in refused:
        if record.id not in locked:
            logger.warning("The claim on delivery %s was lost before its ack.", record.delivery_id)
    return locked


def may_unblock_another(send: Send) -> bool:
    """Return True if another delivery may be waiting for this send's ack."""
    return bool(send.records[0].order_key or send.channel.limits.max_in_flight)
