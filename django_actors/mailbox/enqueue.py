"""Stores a message for a worker, or a later caller, to run.

An enqueue does not lock the actor, so it never waits for a *turn*: the run of an operation. Without
an idempotency key it is one INSERT. With a key, it stores nothing if the key has been sent before:
see `mailbox.idempotency`.
"""

from uuid import UUID

from django_actors import tenants
from django_actors.current_turn import current_turn
from django_actors.db import Busy, Database, Retrier
from django_actors.exceptions import MailboxFull
from django_actors.mailbox import ownership, remembered_keys
from django_actors.mailbox.idempotency import find_original, was_pruned
from django_actors.mailbox.store import pending
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import MessageRow
from django_actors.models import Message
from django_actors.registry import actor_types


def enqueue(db: Database, message: MessageRow, timeout: float) -> UUID:
    """Store the message. Return its request id, or that of the earlier message with its key."""
    if db.buffer and message.idempotency_key is None:
        # Inside `bulk()`, a query for each row would be too slow. So there the check that the actor
        # belongs to the sender's tenant is left to the message's turn, which ends the message as
        # dead if not. A mailbox with a length limit is queried anyway, and there the check is made
        # now, so that another tenant cannot fill the mailbox.
        has_limit = actor_types[message.address.actor_type].cls.max_mailbox_length is not None
        if has_limit or not db.buffer.is_bulk:
            ownership.require_use(db, message.address, tenants.of_carried(message.carried))
        require_room(db, message)
        MessageStore(db).add(message)
        return message.request_id
    return insert_once(db.retrier(timeout), message)


def insert_once(retrier: Retrier, message: MessageRow) -> UUID:
    """Store the message exactly once, even if a lost connection makes the retrier try again.

    Return the request id, as `enqueue` does.
    """
    db, keyed = retrier.db, message.idempotency_key is not None

    def try_once() -> UUID:
        ownership.require_use(db, message.address, tenants.of_carried(message.carried))
        if not retrier.in_doubt and _add_in_one_round_trip(db, message):
            return message.request_id
        write_scope = db.transaction if keyed and not db.in_transaction else db.single_write
        with write_scope(retrier.remaining):
            if request_id := find_stored(retrier, message):
                return request_id
            require_room(db, message)
            if keyed or retrier.in_doubt:
                return _add_unless_taken(retrier, message)
            MessageStore(db).add(message)
            return message.request_id

    return retrier.run(try_once)


def _add_in_one_round_trip(db: Database, message: MessageRow) -> bool:
    """Try the quick way to store a message with a new key. Return False if nothing was stored."""
    key, kind = message.idempotency_key, actor_types[message.address.actor_type]
    # A resent key must get its original request id, and not `MailboxFull`. So if the mailbox has a
    # length limit, the key is looked up first, in a statement of its own.
    if key is None or kind.cls.max_mailbox_length is not None:
        return False
    return MessageStore(db).add_with_new_key(message, key, remembered_keys.search_text(key))


def find_stored(retrier: Retrier, message: MessageRow) -> UUID | None:
    """Return the request id of the row that already stands for this message, if there is one.

    That row is either an earlier message with the same key, or this very message, stored by a try
    whose connection was lost during the commit.
    """
    if retrier.has_committed(Message, request_id=message.request_id):
        retrier.wait_for_replica_if_in_doubt()
        return message.request_id
    original = find_original(retrier.db, message)
    return original.request_id if original else None


def _add_unless_taken(retrier: Retrier, message: MessageRow) -> UUID:
    """Insert the message, unless another sender has used its key since the key was looked up."""
    db, messages = retrier.db, MessageStore(retrier.db)
    id_ = messages.add_unless_taken(message)
    if id_ is None:
        if request_id := find_stored(retrier, message):
            return request_id
        # Neither the key nor the request id was the duplicate. It may have been the primary key, if
        # the id sequence is behind the table, and a plain INSERT raises that error. If the
        # duplicate has been deleted meanwhile, the INSERT succeeds.
        messages.add(message)
        id_ = Message.objects.on(db).values_list("pk", flat=True).get(request_id=message.request_id)
    if was_pruned(db, message):
        # Since the key was read, another sender's message with it has run, and has been deleted
        # as old. So the new row must not run.
        messages.delete_without_key_hashes([id_])
        # This raises `MessagePruned`. If the key's history has changed yet again, `Busy` retries.
        find_original(db, message)
        raise Busy(f"The key's history on {message.address} kept changing.")
    return message.request_id


def require_room(db: Database, message: MessageRow) -> None:
    """Raise `MailboxFull` if the actor's mailbox has reached its `max_mailbox_length`."""
    limit = actor_types[message.address.actor_type].cls.max_mailbox_length
    if limit is None:
        return
    # If the actor is sending to itself, the messages that it has already run in this transaction
    # are still stored as pending, and must not count.
    turn = current_turn()
    already_run = turn.earlier_turns if turn and turn.address == message.address else 0
    if pending.has_at_least(db, message.address, limit + already_run):
        raise MailboxFull(
            f"{message.address} has {limit:,} messages waiting, which is its max_mailbox_length. "
            "Nothing was stored."
        )
