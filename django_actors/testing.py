"""For a project's tests: run what a worker would, here, and keep deliveries from being sent."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync

from django_actors.current_turn import refuse_inside_turn
from django_actors.db import database
from django_actors.deliveries.ack import Unsent, ack_many
from django_actors.deliveries.claim import Claimer
from django_actors.deliveries.fairness import FairnessState
from django_actors.deliveries.send import Send, claim_on, expiring_lanes_of, lanes_of
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.deliveries.store.queues import Due
from django_actors.identifiers import Address
from django_actors.mailbox.drain import drain_mailbox
from django_actors.mailbox.scheduler import ActorScheduler
from django_actors.mailbox.timers import wake_due
from django_actors.records import ClaimedDelivery, Digest, Success
from django_actors.registry import actor_types, channels, get_channel, schedules
from django_actors.registry.channels import is_async
from django_actors.routing import served
from django_actors.schedules.scheduler import Scheduler, log_failure
from django_actors.timing import clock

__all__ = ["drain", "fake_channel"]


def drain(deliveries: bool = True, raise_errors: bool = False, max_turns: int = 10_000) -> int:
    """Run all that is due, and all that follows from it, in this thread. Works under `TestCase`.

    Gives the number of turns and sends. With `raise_errors`, the first exception from a turn or a
    channel is raised here, once its attempt is recorded; a rejection is an answer, and is not. If
    work remains after `max_turns`, it raises `RuntimeError`. It ignores channels' rates. It
    serves all of `DATABASES`, unless it is inside `on_database`.
    """
    refuse_inside_turn("drain()")
    run = _Drain(raise_errors, max_turns)
    try:
        run.everything(deliveries)
    finally:
        run.end_snoozes()
    return run.count


class _Drain:
    def __init__(self, raise_errors: bool, max_turns: int) -> None:
        self.databases = [database(alias) for alias in served()]
        #: The one whose turn it is.
        self.db = self.databases[0]
        self.raise_errors = raise_errors
        self.max_turns = max_turns
        self.count = 0
        self.claimer = Claimer(
            defaultdict(partial(FairnessState, repeatable=True)), obeys_rates=False
        )
        #: Those that lacked a key.
        self.unsent: list[ClaimedDelivery] = []

    def everything(self, deliveries: bool) -> None:
        for db in self.databases:
            self.db = db
            self.schedules()
        while True:
            before = self.count
            for db in self.databases:
                self.db = db
                self._round(deliveries)
            if self.count == before:
                return

    def _round(self, deliveries: bool) -> None:
        while wake_due(self.db):
            pass
        self.mailboxes()
        if deliveries:
            self.outbox()
            # A claim that only ends expired rows counts for nothing, but may enqueue reports.
            self.mailboxes()

    def end_snoozes(self) -> None:
        """So that the next drain, which may have their key, finds them due."""
        for db in self.databases:
            if its := [record for record in self.unsent if record._database == db.alias]:
                db.retrier().commit(partial(DeliveryStore(db).end_snooze, its, clock.now(db)))

    def schedules(self) -> None:
        """By the library's time, which a test can move."""
        declared, now = schedules.complete(self.db.alias), clock.now(self.db)
        scheduler = Scheduler(declared, now)
        for name, due_at in scheduler.look(self.db, now).items() if declared else ():
            try:
                if due_at <= now:
                    scheduler.enqueue(self.db, name, now)
            except Exception:
                if self.raise_errors:
                    raise
                log_failure(name)

    def mailboxes(self) -> None:
        rotation, seen = ActorScheduler(actor_types), set[Address]()
        while found := self.db.retrying(lambda: rotation.step(self.db, 100, seen)):
            seen.update(found)
            for address in found:
                self._mailbox(address)

    def _mailbox(self, address: Address) -> None:
        def batch_limit() -> int:
            return 1 if self.raise_errors else self.max_turns + 1 - self.count

        for attempt in drain_mailbox(self.db, address, batch_limit):
            self._counted(None if attempt.rejection else attempt.exception)

    def outbox(self) -> None:
        db, lanes = self.db, lanes_of(channels.values()) + expiring_lanes_of(channels.values())
        for lane in db.retrying(lambda: Due(db, clock.now(db)).lanes(lanes)):
            channel = channels[lane.channel]
            claim = claim_on(db, lane, "drain", 1, channel.timeout, self.claimer)
            asked_at = time.monotonic()
            while claimed := claim.until_any():
                self._send(Send(channel, claimed, confirmed_at=asked_at))
                asked_at = time.monotonic()

    def _send(self, send: Send) -> None:
        if self.db.in_transaction:
            # A worker's send has no transaction to break, so this one must not break the test's.
            with self.db.transaction():
                send.run()
                if self.db.is_broken():
                    self.db.roll_back()
        else:
            send.run()
        if isinstance(send.verdict, Unsent):
            # Out of this drain's way, however long it takes.
            self.unsent += send.records
            ack_many(self.db, [(record, Unsent("1h")) for record in send.records])
            return
        ack_many(self.db, send.acks())
        self._counted(send.error)
        result = send.verdict.result if isinstance(send.verdict, Success) else None
        if self.raise_errors and result is not None:
            send.channel.conversion.encode_result(result)

    def _counted(self, error: BaseException | None) -> None:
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
    """Record a channel's deliveries in the list that this gives, instead of sending them.

    `result` stands for what the channel returns. It may be a verdict, an exception to raise, or a
    function of the delivery or digest. The channel's checks at `enqueue` still apply.
    """
    real = get_channel(name)
    sent: list[ClaimedDelivery] = []

    def record(item: ClaimedDelivery | Digest) -> Any:
        sent.extend(item.deliveries if isinstance(item, Digest) else [item])
        if issubclass(result if isinstance(result, type) else type(result), BaseException):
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
