"""Locks an actor for work other than a turn, and cancels or retries its messages.

A *turn*, which is one run of an operation, takes the same lock. So none of this can overlap with a
turn of the same actor.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from django_actors import tenants
from django_actors.carried import Carried
from django_actors.db import Busy, Database, Retrier
from django_actors.identifiers import Address
from django_actors.mailbox import outcomes, ownership, wait_lock
from django_actors.mailbox.earlier_messages import EarlierMessages
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.instances import LockIf
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import NO_ARGUMENTS, Attempt, InstanceRow, MessageRow
from django_actors.models import Message
from django_actors.records import UNFINISHED, MessageStatus
from django_actors.timing import clock

T = TypeVar("T")


def run_with_actor_locked(
    retrier: Retrier, address: Address, work: Callable[[InstanceRow], T]
) -> T:
    """Run `work` in a transaction that has locked the actor, and retry on transient errors."""

    def try_once() -> T:
        with wait_lock.lock_actor(retrier, address) as instance:
            instances.extend_lock_to_cluster(retrier.db, instance.id)
            retrier.wait_for_replica_if_in_doubt()
            return work(instance)

    return retrier.run(try_once)


@contextmanager
def lock_actors(db: Database, addresses: Iterable[Address], timeout: float) -> Iterator[None]:
    """Open a transaction that has locked all these actors, for `django_actors.atomic()`.

    The actors are locked in sorted order, so two such transactions cannot deadlock.
    """
    retrier = db.retrier(timeout)
    with ExitStack() as stack:
        retrier.run(lambda: stack.enter_context(db.transaction(retrier.remaining, can_retry=False)))
        for address in sorted(set(addresses)):
            retrier.run(partial(_lock_in_open_transaction, EarlierMessages(retrier, address)))
        yield


def _lock_in_open_transaction(earlier: EarlierMessages) -> None:
    """Lock one actor, or raise `Busy`, after which the caller's retrier tries again.

    Messages run in order. So an operation that the project calls inside `atomic()` would first have
    to run the actor's pending messages. If those are too many and a worker is running them, the
    lock would only stop that worker, so it is not taken yet.
    """
    if earlier.are_left_for_worker():
        raise Busy(
            f"A worker is running more messages of {earlier.address} than fit in the time-out."
        )
    with wait_lock.lock_actor(earlier.retrier, earlier.address, LockIf.UNMARKED) as instance:
        ownership.require_use(earlier.retrier.db, earlier.address, tenants.current(), instance)
        instances.extend_lock_to_cluster(earlier.retrier.db, instance.id)


def cancel_message(db: Database, message: Message) -> bool:
    """Cancel the message, and return True if it had not finished.

    Cancelling a reminder's next occurrence ends the reminder.
    """
    retrier, now, store = db.retrier(), clock.now(db), MessageStore(db)

    def cancel(instance: InstanceRow) -> bool:
        rows = list(Message.objects.on(db).filter(pk=message.pk, status__in=UNFINISHED))
        if not rows:
            has_committed = retrier.has_committed(
                Message, pk=message.pk, status="cancelled", finished_at=now
            )
            db.roll_back()
            return has_committed
        announce_cancelled(db, rows)
        if rows[0].erased_arguments == NO_ARGUMENTS:
            # The sender's data has been erased. The row was kept only so that it could still run.
            store.delete([message.pk])
        else:
            store.cancel(message.pk, now)
        # Messages behind a failed one are *parked*, or hidden from workers, and must now be seen.
        store.unpark_with(rows[0])
        if waiting := pending.first_messages(db, message.address, 1):
            store.unpark_head(waiting)
        elif instance.started_by:
            # `started_by` is a *start marker*: a worker's note that it is about to run the actor,
            # which keeps callers off. No worker would come to remove it now that the mailbox is
            # empty.
            instances.clear_markers(db, [instance.id])
        return True

    return message.status in UNFINISHED and run_with_actor_locked(retrier, message.address, cancel)


def retry_message(db: Database, message: Message) -> bool:
    """Put a message that ran out of attempts back in its mailbox. Return True if it was dead.

    The message keeps its request id and its idempotency key.
    """

    def retry(instance: InstanceRow) -> bool:
        if MessageStore(db).revive(message.address, message.pk):
            return True
        db.roll_back()
        return False

    retrier = db.retrier()
    is_dead = message.status == MessageStatus.DEAD
    return is_dead and run_with_actor_locked(
        retrier, message.address, retrier.keeping_result(retry)
    )


def announce_cancelled(db: Database, messages: Iterable[Message]) -> None:
    """Tell each cancelled message's `reply_to` operation, and send its signal after the commit."""
    attempts = []
    for message in messages:
        row = MessageRow(
            message.request_id,
            message.address,
            message.operation,
            "{}",
            reply_to=message.reply_to,
            id=message.pk,
        )
        row.priority, row.carried = message.priority or 0, Carried.of(message)
        attempts.append(Attempt(row, MessageStatus.CANCELLED, message.attempts))
        outcomes.enqueue_owed_report(db, attempts[-1])
    outcomes.announce(db, attempts)
