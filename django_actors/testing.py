"""Helpers for a project's tests, which have no worker.

`drain` runs in the test's own thread what a worker would run: schedules, actors' turns, and
deliveries. `fake_channel` records a channel's deliveries instead of sending them.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync

from django_actors.conf import LONGEST_WAIT
from django_actors.current_turn import refuse_inside_turn
from django_actors.db import database
from django_actors.deliveries.ack import ack_many
from django_actors.deliveries.claim import claim_ttl, claim_until_any
from django_actors.deliveries.claim_request import ClaimRequest
from django_actors.deliveries.fairness import FairnessState
from django_actors.deliveries.send import Send
from django_actors.deliveries.store.queues import Due, queues_to_expire, queues_to_send
from django_actors.deliveries.store.transitions import DeliveryStore
from django_actors.deliveries.verdicts import Unsent
from django_actors.identifiers import Address
from django_actors.mailbox.drain import drain_mailbox
from django_actors.mailbox.scheduler import ActorScheduler
from django_actors.mailbox.timers import wake_due
from django_actors.records import ClaimedDelivery, Digest
from django_actors.registry import actor_types, channels, get_channel, schedules
from django_actors.registry.channels import is_async
from django_actors.routing import served_aliases
from django_actors.schedules.scheduler import Scheduler, log_failure
from django_actors.timing import clock

__all__ = ["drain", "fake_channel"]


def drain(deliveries: bool = True, raise_errors: bool = False, max_turns: int = 10_000) -> int:
    """Run all that is due, and all that follows from it, in this thread. Works under `TestCase`.

    Return the number of turns and sends. With `raise_errors`, the first exception from a turn or a
    channel is raised here, once its attempt is recorded. A rejection is an answer, and is never
    raised. If work remains after `max_turns`, raise `RuntimeError`. Channels' rates are ignored.
    Every database that the library uses is drained, unless the call is inside `on_database`.
    """
    refuse_inside_turn("drain()")
    run = _Drain(raise_errors, max_turns)
    try:
        run.run_until_idle(deliveries)
    finally:
        run.end_snoozes()
    return run.count


class _Drain:
    """The state of one call of `drain`."""

    def __init__(self, raise_errors: bool, max_turns: int) -> None:
        self.databases = [database(alias) for alias in served_aliases()]
        #: The database that is being drained.
        self.db = self.databases[0]
        self.raise_errors = raise_errors
        self.max_turns = max_turns
        #: The number of turns and sends so far.
        self.count = 0
        self.fairness = FairnessState(repeatable=True)
        #: Deliveries that could not be sent, for want of an encryption key or of their code.
        #: They are snoozed until the drain ends.
        self.unsent: list[ClaimedDelivery] = []

    def run_until_idle(self, deliveries: bool) -> None:
        """Go round the databases until a whole round has run no turn and no send."""
        for db in self.databases:
            self.db = db
            self._enqueue_due_schedules()
        while True:
            before = self.count
            for db in self.databases:
                self.db = db
                self._run_round(deliveries)
            if self.count == before:
                return

    def _run_round(self, deliveries: bool) -> None:
        while wake_due(self.db):
            pass
        self._run_mailboxes()
        if deliveries:
            self._send_deliveries()
            # A claim that only ends expired rows adds nothing to `count`, so no further round may
            # follow. But it may have enqueued reports.
            self._run_mailboxes()

    def end_snoozes(self) -> None:
        """Make the unsent deliveries due again, since the next drain may have their key."""
        for db in self.databases:
            if records := [record for record in self.unsent if record._database == db.alias]:
                db.retrier().commit(partial(DeliveryStore(db).end_snooze, records, clock.now(db)))

    def _enqueue_due_schedules(self) -> None:
        """Enqueue the schedules that are due by `clock.now`, which a test can move."""
        declared, now = schedules.runnable_schedules(self.db.alias), clock.now(self.db)
        scheduler = Scheduler(declared, now)
        for name, due_at in scheduler.refresh(self.db, now).items() if declared else ():
            try:
                if due_at <= now:
                    scheduler.enqueue(self.db, [name], now)
            except Exception:
                if self.raise_errors:
                    raise
                log_failure(name)

    def _run_mailboxes(self) -> None:
        scheduler, seen = ActorScheduler(actor_types), set[Address]()
        while found := self.db.retrying(lambda: scheduler.next_actors(self.db, 100, seen)):
            seen.update(found)
            for address in found:
                self._run_mailbox(address)

    def _run_mailbox(self, address: Address) -> None:
        def batch_limit() -> int:
            # With `raise_errors`, no turn may run after the first turn that fails.
            return 1 if self.raise_errors else self.max_turns + 1 - self.count

        for attempt in drain_mailbox(self.db, address, batch_limit):
            self._count_attempt(None if attempt.rejection else attempt.exception)

    def _send_deliveries(self) -> None:
        """Claim, send and ack what is due in each queue, one delivery or digest at a time."""
        db, queues = (
            self.db,
            queues_to_send(channels.values()) + queues_to_expire(channels.values()),
        )
        for queue in db.retrying(lambda: Due(db, clock.now(db)).queues_with_due_rows(queues)):
            channel = channels[queue.channel]
            request = ClaimRequest(
                node_id="drain",
                limit=1,
                ttl=claim_ttl(min(channel.timeout, LONGEST_WAIT.total_seconds())),
                channels=[queue.channel],
                fairness=self.fairness,
                digests=queue.digested,
                only_expired=queue.only_expired,
                obeys_rates=False,
            )
            asked_at = time.monotonic()
            while claimed := claim_until_any(db, request):
                self._send(Send(channel, claimed, confirmed_at=asked_at))
                asked_at = time.monotonic()

    def _send(self, send: Send) -> None:
        """Run one send and ack it."""
        if self.db.in_transaction:
            # A worker's send has no transaction to break, so this one must not break the test's.
            with self.db.transaction():
                send.run()
                if self.db.is_broken():
                    self.db.roll_back()
        else:
            send.run()
        if isinstance(send.verdict, Unsent):
            # A long snooze keeps this drain from claiming the rows again. `end_snoozes` undoes it.
            self.unsent += send.records
            verdict = replace(send.verdict, after="1h")
            ack_many(self.db, [(record, verdict) for record in send.records])
            if send.error and self.raise_errors:
                raise send.error
            return
        ack_many(self.db, send.acks())
        self._count_attempt(send.error)

    def _count_attempt(self, error: BaseException | None) -> None:
        self.count += 1
        if error is not None and self.raise_errors:
            raise error
        if self.count > self.max_turns:
            raise RuntimeError(
                f"drain() found more than max_turns={self.max_turns:,} to run. Do actors keep "
                "sending to each other? If there really is that much, raise max_turns."
            )


@contextmanager
def fake_channel(name: str, result: Any = None) -> Iterator[list[ClaimedDelivery]]:
    """Record a channel's deliveries in the list that this yields, instead of sending them.

    `result` stands for what the channel returns. It may be a verdict, an exception to raise, or a
    function of the delivery or digest. The channel's checks at `enqueue` still apply.
    """
    real = get_channel(name)
    sent: list[ClaimedDelivery] = []

    def record(item: ClaimedDelivery | Digest) -> Any:
        sent.extend(item.deliveries if isinstance(item, Digest) else [item])
        result_class = result if isinstance(result, type) else type(result)
        if issubclass(result_class, BaseException):
            raise result
        if not callable(result):
            return result
        return (async_to_sync(result) if is_async(result) else result)(item)

    channels[name] = replace(
        real, send=record, send_digest=None if real.refuses_digests else record
    )
    try:
        yield sent
    finally:
        channels[name] = real
