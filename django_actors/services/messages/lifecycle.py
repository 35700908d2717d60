"""What is done to an actor between its turns: cancel, retry, destroy, and holding it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from django.db.models import QuerySet

from django_actors.db import Database, Tries, instances, mail
from django_actors.db.rows import INSTANCE, Attempt, InstanceRow, MessageRow
from django_actors.identifiers import Address
from django_actors.models import Delivery, Message
from django_actors.models.mailboxes import Mailboxes
from django_actors.models.outbox import Outbox
from django_actors.records import UNFINISHED, MessageStatus
from django_actors.services.messages import outcomes
from django_actors.timing import clock

T = TypeVar("T")

CHUNK = 500


def with_actor(tries: Tries, address: Address, work: Callable[[InstanceRow], T]) -> T:
    """Do `work` in a transaction that holds the actor."""

    def once() -> T:
        with instances.holding(tries.db, address, tries.remaining) as instance:
            return work(instance)

    return tries.run(once)


@contextmanager
def holding_all(db: Database, addresses: Iterable[Address], timeout: float) -> Iterator[None]:
    """A transaction that holds these actors. Everyone locks in one order, so none deadlocks."""
    tries = db.tries(timeout)
    with ExitStack() as stack:
        tries.run(lambda: stack.enter_context(db.transaction(tries.remaining)))
        for address in sorted(set(addresses)):
            tries.run(partial(instances.lock, db, address))
        yield


def cancel_message(db: Database, message: Message) -> bool:
    """True if it had not finished. Cancelling a reminder's occurrence ends the reminder."""
    tries, now, mailboxes = db.tries(), clock.now(), Mailboxes(db)

    def cancel(instance: InstanceRow) -> bool:
        rows = list(Message.objects.on(db).filter(pk=message.pk, status__in=UNFINISHED))
        if not rows:
            landed = tries.landed(Message, pk=message.pk, status="cancelled", finished_at=now)
            db.roll_back()
            return landed
        mailboxes.cancel(message.pk, now)
        _announce_cancelled(db, rows)
        if waiting := mail.front(db, message.address, 1):
            mailboxes.unpark(waiting)
        elif instance.started_by:
            # No worker will come for an empty mailbox, and callers keep off a marked one.
            instances.unmark(db, [instance.id])
        return True

    return message.status in UNFINISHED and with_actor(tries, message.address, cancel)


def retry_message(db: Database, message: Message) -> bool:
    """True if it was dead. The same row joins the end of its mailbox, with its id and key."""

    def retry(instance: InstanceRow) -> bool:
        if Mailboxes(db).revive(message.address, message.pk):
            return True
        db.roll_back()
        return False

    return message.status == MessageStatus.DEAD and with_actor(db.tries(), message.address, retry)


def destroy(db: Database, address: Address) -> bool:
    """Delete state, messages, reminders and remembered keys. True if there were any."""
    messages, mailboxes = Message.objects.on(db), Mailboxes(db)

    def delete(instance: InstanceRow) -> bool:
        # In this order, an ack or a turn that owes a report either has enqueued it before the
        # messages are deleted, or finds that it owes none.
        owed = {"reply_type": address.actor_type, "reply_id": address.actor_id}
        for ids in _chunks(Delivery.objects.on(db).filter(**owed)):
            Outbox(db).forget_reports(ids)
        for ids in _chunks(messages.filter(**owed)):
            mailboxes.forget_reports(ids)
        found = instance.state is not None or instance.remembered_keys != "[]"
        for ids in _chunks(Message.objects.of(db, address)):
            unfinished = messages.filter(pk__in=ids, status__in=UNFINISHED)
            _announce_cancelled(db, unfinished.defer("arguments", "error"))
            mailboxes.delete(ids)
            found = True
        db.delete(INSTANCE, [instance.id])
        return found

    return with_actor(db.tries(), address, delete)


def _chunks(rows: QuerySet[Any]) -> Iterator[list[int]]:
    """Ids, until none is left or only a trickle. Using a chunk must take it out of `rows`."""
    while ids := list(rows.values_list("pk", flat=True)[:CHUNK]):
        yield sorted(ids)
        if len(ids) < CHUNK:
            return


def _announce_cancelled(db: Database, messages: Iterable[Message]) -> None:
    attempts = []
    for m in messages:
        row = MessageRow(m.request_id, m.address, m.operation, "{}", reply_to=m.reply_to, id=m.pk)
        attempts.append(Attempt(row, MessageStatus.CANCELLED, m.attempts))
        outcomes.report(db, attempts[-1])
    outcomes.announce(db, attempts)
