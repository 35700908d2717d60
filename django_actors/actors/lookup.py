"""Finding a message again. Knowing its id or key grants nothing: the send's hook is asked."""

from contextlib import ExitStack
from copy import deepcopy
from typing import Any
from uuid import UUID

from django.db import connections, transaction

from django_actors import tenants
from django_actors.actors.key_owners import digest_if_user
from django_actors.authorization import (
    SYSTEM,
    UNSET,
    AuthorizationRequest,
    allows,
    authorize,
    hook_for,
)
from django_actors.codec import masked
from django_actors.db import Database
from django_actors.exceptions import InvalidArguments, InvalidPayload, MessagePruned, Unauthorized
from django_actors.identifiers import Address, exact_id, parse_uuid
from django_actors.logs import logger
from django_actors.mailbox import ownership
from django_actors.mailbox.idempotency import by_key
from django_actors.models import Message
from django_actors.records import Origin
from django_actors.registry import find_operation
from django_actors.tenants import Tenant


def context_of(reference: Any, given: Any) -> Any:
    return getattr(reference, "actor_context", None) if given is UNSET else given


def find(
    db: Database,
    request_id: Any,
    key: Any,
    reference: Any,
    context: Any,
    key_owner: UUID | None = None,
) -> Message | None:
    """Return the message, if the caller may see it.

    A key is looked up for `key_owner`, which by default is the context if that is a user.
    """
    if (request_id is None) == (key is None):
        raise TypeError("find_by() takes exactly one of request_id and idempotency_key.")
    address = getattr(reference, "actor_address", None)
    if not isinstance(address, Address) and (reference is not None or key is not None):
        raise TypeError(
            "find_by() needs reference=SomeActor.ref(id) here: a key is unique only within one "
            "actor, and a reference is what names it."
        )
    context, tenant = context_of(reference, context), tenants.current()
    if address is None or key is None:
        message = by_request_id(db, request_id)
        if message is None or address not in (None, message.address):
            return None
    else:
        owner = key_owner or digest_if_user(context)
        message = _find_key(db, address, key, context, owner, tenant)
    if message is None or not _is_visible_to(db, tenant, message.address, tenants.of_row(message)):
        return None
    return message if _may_read(message, context) else None


def by_request_id(db: Database, request_id: Any) -> Message | None:
    parsed = parse_uuid(request_id, "request_id")
    if parsed is None:
        return None
    rows = Message.objects.on(db)
    return db.retrying(lambda: next(iter(rows.filter(request_id=parsed)), None))


def require_own_tenant(db: Database, tenant: Tenant, message: Message) -> None:
    """Refuse a reference that is used in another tenant than the message's."""
    if not _is_visible_to(db, tenant, message.address, tenants.of_row(message)):
        raise Unauthorized(f"Message {message.request_id} belongs to another tenant.")


def _is_visible_to(db: Database, tenant: Tenant, address: Address, sender: Tenant | None) -> bool:
    """Whether `tenant` may see a message: no other tenant has sent it, or owns its actor."""
    if not tenant:
        return True
    return not tenants.differ(tenant, sender) and db.retrying(
        lambda: ownership.may_use(db, address, tenant)
    )


def _find_key(
    db: Database, address: Address, key: Any, context: Any, owner: UUID | None, tenant: Tenant
) -> Message | None:
    try:
        key = exact_id(key, "idempotency_key")
    except InvalidArguments:
        raise
    except InvalidPayload:
        return None
    history = db.retrying(lambda: by_key(db, address, key))
    if history.belongs_to_another(owner):
        return None
    entry, sender = history.entry, history.hash.tenant if history.hash else None
    # A hash alone has no arguments for the hook, so the key cannot be told from an unused one.
    if entry and "arguments" in entry and _is_visible_to(db, tenant, address, sender):
        name = entry["operation"]
        operation = find_operation(address.actor_type, name)
        request = AuthorizationRequest(
            "read", *address, name, masked(entry["arguments"]), context, db.alias
        )
        if context is SYSTEM or (
            operation and not operation.internal and _allows(operation.is_query, request)
        ):
            raise MessagePruned(key)
    return history.message


def _request(message: Message, action: str, context: Any) -> AuthorizationRequest:
    arguments = deepcopy(masked(message.arguments))
    return AuthorizationRequest(
        action, *message.address, message.operation, arguments, context, str(message._state.db)
    )


def _is_public(message: Message) -> bool:
    operation = find_operation(message.actor_type, message.operation)
    return operation is not None and not operation.internal and message.origin != Origin.REPORT


def _may_read(message: Message, context: Any) -> bool:
    return context is SYSTEM or (
        _is_public(message) and _allows(message.is_query, _request(message, "read", context))
    )


def _allows(is_query: bool, request: AuthorizationRequest) -> bool:
    opened = connections.all(initialized_only=True)
    sound = [c for c in opened if c.in_atomic_block and not c.needs_rollback]
    try:
        with ExitStack() as savepoints:
            # A hook whose own SQL fails must not leave the caller's transaction broken either.
            for connection in sound:
                savepoints.enter_context(transaction.atomic(using=connection.alias))
            return allows(hook_for(is_query), request)
    except Exception:
        if any(connection.needs_rollback for connection in sound):
            # It took the caller's transaction with it, which would now roll back in silence.
            raise
        # Raising would tell a stranger that there is something to find.
        logger.exception("%s raised during a lookup, which found nothing.", hook_for(is_query))
        return False


def authorize_stored(message: Message, action: str, context: Any) -> None:
    """Ask again, for one who already holds a reference."""
    if context is SYSTEM:
        return
    if not _is_public(message) or (action != "read" and message.origin != Origin.CALLER):
        raise Unauthorized(
            f"Only django_actors.SYSTEM and administration may {action} this message: it is "
            "internal, was sent by a turn, or has no code in this process."
        )
    authorize(hook_for(message.is_query), _request(message, action, context))
