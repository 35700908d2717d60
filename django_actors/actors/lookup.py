"""Find a stored message for a caller, and decide whether that caller may see or change it.

`find_by`, `MessageReference` and the HTTP lookup view come here. Knowing a request id or an
idempotency key grants nothing: the authorization hook that guards sending the message is asked
again, with the stored arguments. A lookup that is refused returns None, as does one that finds
nothing, so a stranger cannot tell whether the message exists.

A *context* is the caller's `authorization_context`, such as a user. `tenants.py` defines a tenant.

HTTP clients choose their own idempotency keys. A message that came over HTTP therefore stores a
hash of its key's *owner*, so that another user with the same key does not get the first's result.
"""

from contextlib import ExitStack
from typing import Any
from uuid import UUID, uuid5

from django.db import connections, transaction
from django.db.models import Model

from django_actors import tenants
from django_actors.authorization import (
    SYSTEM,
    UNSET,
    AuthorizationRequest,
    allows,
    authorize,
    hook_for,
)
from django_actors.codec import dumps, loads, masked
from django_actors.codec.sealed import mask
from django_actors.db import Database
from django_actors.exceptions import InvalidArguments, InvalidPayload, MessagePruned, Unauthorized
from django_actors.identifiers import Address, Id, exact_id, parse_uuid
from django_actors.logs import logger
from django_actors.mailbox import ownership
from django_actors.mailbox.idempotency import read_key_history
from django_actors.mailbox.store import lookups
from django_actors.models import Message
from django_actors.records import Origin
from django_actors.registry import find_operation
from django_actors.tenant_schemas import aliases_with_schemas, schema_carrier
from django_actors.tenants import Tenant


def context_of(reference: Any, given: Any) -> Any:
    """Return the authorization context that was `given`, or by default the reference's own."""
    return getattr(reference, "actor_context", None) if given is UNSET else given


def find(
    db: Database,
    request_id: Any,
    key: Any,
    reference: Any,
    context: Any,
    key_owner: UUID | None = None,
) -> Message | None:
    """Return the message with this request id or idempotency key, if the caller may see it.

    A key needs the `reference` of its actor. If the key was sent over HTTP, only its owner finds
    it: `key_owner`, or by default the context if that is a user. Raise `MessagePruned` if the
    caller may see the key's message, but that message has finished and been deleted.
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
        message = _find_by_key(db, address, key, context, owner, tenant)
    if message is None or not _is_visible_to(db, tenant, message.address, tenants.of_row(message)):
        return None
    return message if _may_read(message, context) else None


def by_request_id(db: Database, request_id: Any) -> Message | None:
    """Return the message with this request id, or None. No authorization is checked."""
    parsed = parse_uuid(request_id, "request_id")
    if parsed is None:
        return None
    return db.retrying(lambda: lookups.by_request_id(db, parsed))


def require_own_tenant(db: Database, tenant: Tenant, message: Message) -> None:
    """Raise `Unauthorized` if the message belongs to another tenant than `tenant`."""
    if not _is_visible_to(db, tenant, message.address, tenants.of_row(message)):
        raise Unauthorized(f"Message {message.request_id} belongs to another tenant.")


def _is_visible_to(db: Database, tenant: Tenant, address: Address, sender: Tenant | None) -> bool:
    """Whether `tenant` may see a message: no other tenant has sent it, or owns its actor."""
    if not tenant:
        return True
    return not tenants.differ(tenant, sender) and db.retrying(
        lambda: ownership.may_use(db, address, tenant)
    )


def _find_by_key(
    db: Database, address: Address, key: Any, context: Any, owner: UUID | None, tenant: Tenant
) -> Message | None:
    """Return the key's message, or raise `MessagePruned` if the caller may know that it is gone.

    The caller must still check that a returned message may be read.
    """
    try:
        key = exact_id(key, "idempotency_key")
    except InvalidArguments:
        raise
    except InvalidPayload:
        # The key has the right type but could not have been stored, so it finds nothing.
        return None
    history = db.retrying(lambda: read_key_history(db, address, key))
    if history.belongs_to_another(owner):
        return None
    remembered, sender = history.entry, history.hash.tenant if history.hash else None
    # After a message is pruned, its actor remembers the key and arguments for a while, and later
    # only a hash of the key is left. Without the arguments the hook cannot be asked, so such a key
    # is treated as unused.
    if remembered and "arguments" in remembered and _is_visible_to(db, tenant, address, sender):
        name = remembered["operation"]
        operation = find_operation(address.actor_type, name)
        request = AuthorizationRequest(
            "read", *address, name, masked(remembered["arguments"]), context, db.alias
        )
        if context is SYSTEM or (
            operation and not operation.internal and _hook_allows(operation.is_query, request)
        ):
            raise MessagePruned(key)
    return history.message


def _authorization_request(message: Message, action: str, context: Any) -> AuthorizationRequest:
    """Return what the hook is asked about a stored message, with its secrets masked."""
    # The hook gets a copy, so that it cannot change the message.
    arguments = loads(mask(dumps(message.arguments)))
    return AuthorizationRequest(
        action, *message.address, message.operation, arguments, context, str(message._state.db)
    )


def _is_open_to_callers(message: Message) -> bool:
    """Whether a hook may grant access: the operation is known, not internal, and no report."""
    operation = find_operation(message.actor_type, message.operation)
    return operation is not None and not operation.internal and message.origin != Origin.REPORT


def _may_read(message: Message, context: Any) -> bool:
    return context is SYSTEM or (
        _is_open_to_callers(message)
        and _hook_allows(message.is_query, _authorization_request(message, "read", context))
    )


def _hook_allows(is_query: bool, request: AuthorizationRequest) -> bool:
    """Ask the hook about a lookup. An exception in the hook is logged, and counts as a refusal."""
    opened = connections.all(initialized_only=True)
    intact = [each for each in opened if each.in_atomic_block and not each.needs_rollback]
    try:
        with ExitStack() as savepoints:
            # With savepoints, a hook whose SQL fails does not break the caller's transactions.
            for connection in intact:
                savepoints.enter_context(transaction.atomic(using=connection.alias))
            return allows(hook_for(is_query), request)
    except Exception:
        if any(connection.needs_rollback for connection in intact):
            # The error has undone a transaction of the caller's after all. Hiding the error would
            # let that transaction roll back unnoticed.
            raise
        # Raising would tell a stranger that there is something to find.
        logger.exception("%s raised during a lookup, which found nothing.", hook_for(is_query))
        return False


def authorize_stored(message: Message, action: str, context: Any) -> None:
    """Raise `Unauthorized` unless the holder of a `MessageReference` may do this to its message.

    `action` is "read", "cancel" or "retry". The hook is asked each time, since access can be
    revoked.
    """
    if context is SYSTEM:
        return
    if not _is_open_to_callers(message) or (action != "read" and message.origin != Origin.CALLER):
        raise Unauthorized(
            f"Only django_actors.SYSTEM and administration may {action} this message: it is "
            "internal, was sent by a turn, or has no code in this process."
        )
    authorize(hook_for(message.is_query), _authorization_request(message, action, context))


#: The namespace of owners' digests. They are stored, so it must never change.
_OWNER_NAMESPACE = UUID("0c8f6e0a-3b1d-4c57-9d42-7a5e91b3c6f2")


def owner_digest(owner: Model | Id | None) -> UUID | None:
    """Return the hash that is stored for the owner of an idempotency key that came over HTTP.

    The owner is a user, another model instance or an id. None stands for no owner.
    """
    given: object = owner
    if isinstance(given, Model):
        # The table is hashed and not the model, so that a proxy model is the same owner.
        return _digest(given._meta.db_table, str(given.pk))
    if isinstance(given, Id):
        return _digest(str(given))
    if given is not None:
        raise TypeError(
            f"get_key_owner() gave {type(given).__name__}, expected a model instance, a str, an "
            "int, a UUID or None."
        )
    return None


def _digest(*identity: str) -> UUID:
    # Under django-tenants each schema can have a table of users, with the same ids.
    schema = schema_carrier.capture() if aliases_with_schemas() else ""
    return uuid5(_OWNER_NAMESPACE, ascii((schema, *identity)))


def digest_if_user(context: object) -> UUID | None:
    """Return the digest of an authorization context that is a user, and None for any other."""
    if isinstance(context, Model) and getattr(context, "is_authenticated", False):
        return owner_digest(context)
    return None
