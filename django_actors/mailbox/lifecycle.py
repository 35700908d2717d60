"""What is done to an actor between its turns: cancel, retry, destroy, and holding it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from django_actors import tenants
from django_actors.carried import Carried
from django_actors.db import Busy, Database, Retrier
from django_actors.db.tables import INSTANCE
from django_actors.identifiers import Address
from django_actors.mailbox import outcomes, ownership, wait_lock
from django_actors.mailbox.backlog import Backlog
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.instances import Only
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import NO_ARGUMENTS, Attempt, InstanceRow, MessageRow
from django_actors.models import Message
from django_actors.records import UNFINISHED, MessageStatus
from django_actors.timing import clock

T = TypeVar("T")


def with_actor(retrier: Retrier, address: Address, work: Callable[[InstanceRow], T]) -> T:
    """Do `work` in a transaction that holds the actor."""

    def once() -> T:
        with wait_lock.holding(retrier, address) as instance:
            retrier.db.touch_locked_rows(INSTANCE, [instance.id])
            retrier.wait_for_replica_if_in_doubt()
            return work(instance)

    return retrier.run(once)


@contextmanager
def holding_all(db: Database, addresses: Iterable[Address], timeout: float) -> Iterator[None]:
    """A transaction that holds these actors. Everyone locks in one order, so none deadlocks."""
    retrier = db.retrier(timeout)
    with ExitStack() as stack:
        retrier.run(lambda: stack.enter_context(db.transaction(retrier.remaining, can_retry=False)))
        for address in sorted(set(addresses)):
            retrier.run(partial(_add_to_transaction, Backlog(retrier, address)))
        yield


def _add_to_transaction(ahead: Backlog) -> None:
    if ahead.is_left_for_worker():
        raise Busy(f"A worker is running more mail of {ahead.address} than fits in the time-out.")
    with wait_lock.holding(ahead.retrier, ahead.address, Only.UNMARKED) as instance:
        ownership.require_use(ahead.retrier.db, ahead.address, tenants.current(), instance)
        ahead.retrier.db.touch_locked_rows(INSTANCE, [instance.id])


def cancel_message(db: Database, message: Message) -> bool:
    """True if it had not finished. Cancelling a reminder's next occurrence ends it."""
    retrier, now, mailboxes = db.retrier(), clock.now(db), MessageStore(db)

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
            mailboxes.delete([message.pk])
        else:
            mailboxes.cancel(message.pk, now)
        mailboxes.unpark_urgent(rows[0])
        if waiting := pending.front(db, message.address, 1):
            mailboxes.unpark(waiting)
        elif instance.started_by:
            # No worker will come for an empty mailbox, and callers keep off a marked one.
            instances.unmark(db, [instance.id])
        return True

    return message.status in UNFINISHED and with_actor(retrier, message.address, cancel)


def retry_message(db: Database, message: Message) -> bool:
    """True if it was dead. The same row joins the end of its mailbox, with its id and key."""

    def retry(instance: InstanceRow) -> bool:
        if MessageStore(db).revive(message.address, message.pk):
            return True
        db.roll_back()
        return False

    retrier = db.retrier()
    is_dead = message.status == MessageStatus.DEAD
    return is_dead and with_actor(retrier, message.address, retrier.keeping_result(retry))


def announce_cancelled(db: Database, messages: Iterable[Message]) -> None:
    attempts = []
    for m in messages:
        row = MessageRow(m.request_id, m.address, m.operation, "{}", reply_to=m.reply_to, id=m.pk)
        row.priority, row.carried = m.priority or 0, Carried.of(m)
        attempts.append(Attempt(row, MessageStatus.CANCELLED, m.attempts))
        outcomes.report(db, attempts[-1])
    outcomes.announce(db, attempts)
