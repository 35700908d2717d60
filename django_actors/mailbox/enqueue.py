"""Store a message for later. It locks no instance row, so it never waits for a turn."""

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
    """Give the request id that stands for the message: its own, or the one its key already has."""
    if db.buffer and message.idempotency_key is None:
        # A query for each row would undo the point of `bulk()`, so the tenant is left for the turn
        # to check. A bounded mailbox is queried anyway, and a stranger must not fill it.
        if actor_types[message.address.actor_type].cls.max_mailbox_length is not None:
            ownership.require_use(db, message.address, tenants.of_carried(message.carried))
        require_room(db, message)
        MessageStore(db).add(message)
        return message.request_id
    return store(db.retrier(timeout), message)


def store(retrier: Retrier, message: MessageRow) -> UUID:
    db, keyed = retrier.db, message.idempotency_key is not None

    def once() -> UUID:
        ownership.require_use(db, message.address, tenants.of_carried(message.carried))
        if not retrier.in_doubt and _add_at_once(db, message):
            return message.request_id
        scope = db.transaction if keyed and not db.in_transaction else db.writing
        with scope(retrier.remaining):
            if request_id := stored_as(retrier, message):
                return request_id
            require_room(db, message)
            if keyed or retrier.in_doubt:
                return _add_unless_taken(retrier, message)
            MessageStore(db).add(message)
            return message.request_id

    return retrier.run(once)


def _add_at_once(db: Database, message: MessageRow) -> bool:
    key, kind = message.idempotency_key, actor_types[message.address.actor_type]
    # A full mailbox must still answer a resent key, so there the key is looked up first.
    if key is None or kind.cls.max_mailbox_length is not None:
        return False
    return MessageStore(db).add_with_new_key(message, key, remembered_keys.mention(key))


def stored_as(retrier: Retrier, message: MessageRow) -> UUID | None:
    """The request id of the row that stands for this message already, if one does."""
    if retrier.has_committed(Message, request_id=message.request_id):
        retrier.wait_for_replica_if_in_doubt()
        return message.request_id
    original = find_original(retrier.db, message)
    return original.request_id if original else None


def _add_unless_taken(retrier: Retrier, message: MessageRow) -> UUID:
    db, mailboxes = retrier.db, MessageStore(retrier.db)
    id_ = mailboxes.add_unless_taken(message)
    if id_ is None:
        if request_id := stored_as(retrier, message):
            return request_id
        # It was not the duplicate that we expected, so let the database name what it was.
        mailboxes.add(message)
        id_ = Message.objects.on(db).values_list("pk", flat=True).get(request_id=message.request_id)
    if was_pruned(db, message):
        # Since the key was read, another sender has run it and its row has been pruned.
        mailboxes.delete_without_trace([id_])
        find_original(db, message)
        raise Busy(f"The key's history on {message.address} kept changing.")
    return message.request_id


def require_room(db: Database, message: MessageRow) -> None:
    limit = actor_types[message.address.actor_type].cls.max_mailbox_length
    if limit is None:
        return
    turn = current_turn()
    ended = turn.ended_before if turn and turn.address == message.address else 0
    if pending.has_at_least(db, message.address, limit + ended):
        raise MailboxFull(
            f"{message.address} has {limit:,} messages waiting, which is its max_mailbox_length. "
            "Nothing was stored."
        )
