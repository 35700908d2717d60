"""Keeps an actor to the first tenant that uses it, in a project with several tenants.

A *tenant* is a dict of the context values by which the project separates its customers, such as a
schema name (see `tenants`). It is empty in a project without any, and then every check here passes.

A *turn*, or run of an operation, writes its tenant to the actor's row. A new message is checked
against that row when it is sent. It is checked again before its turn, because the first messages of
two tenants can race.
"""

from django_actors import tenants
from django_actors.codec import dumps, loads
from django_actors.db import Database
from django_actors.exceptions import Unauthorized
from django_actors.identifiers import Address
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.models import Instance, Message
from django_actors.registry import actor_types
from django_actors.tenants import Tenant

#: How many of an actor's messages are searched for a tenant, if its row names none. The limit
#: keeps a long mailbox with no tenant from slowing every send.
_MESSAGES_SEARCHED = 100


def may_use(
    db: Database, address: Address, tenant: Tenant, instance: InstanceRow | None = None
) -> bool:
    """Whether the tenant may use the actor. Pass `instance` if the actor's row has been read."""
    if not tenant or is_shared(address):
        return True
    return not tenants.differ(tenant, _owner(db, address, instance))


def require_use(
    db: Database, address: Address, tenant: Tenant, instance: InstanceRow | None = None
) -> None:
    """Raise `Unauthorized` unless the tenant may use the actor."""
    if not may_use(db, address, tenant, instance):
        raise _refusal(address)


def assign(db: Database, address: Address, tenant: Tenant, instance: InstanceRow) -> None:
    """Set `instance.tenant` before a turn of this tenant, or raise `Unauthorized`.

    The actor must be locked. The caller saves the row, also after it has caught `Unauthorized`,
    because the true owner is set then too. If no owner were stored, the actor's oldest stored
    message would decide the owner. That could one day be the refused message, once older ones are
    deleted.
    """
    if not tenant or is_shared(address):
        return
    owner = _owner(db, address, instance)
    is_refused = tenants.differ(tenant, owner)
    instance.tenant = dumps(owner if is_refused else {**tenant, **owner})
    if is_refused:
        raise _refusal(address)


def is_shared(address: Address) -> bool:
    """Return whether the actor's class sets `actor_shared`, which lets every tenant use it."""
    kind = actor_types.get(address.actor_type)
    return kind is not None and kind.cls.actor_shared


def _owner(db: Database, address: Address, instance: InstanceRow | None) -> Tenant:
    """Return the tenant that owns the actor, which is empty if no tenant has used the actor."""
    if instance is None:
        row = Instance.objects.on(db).filter(**address._asdict())
        stored = next(iter(row.values_list("tenant", flat=True)), None)
    else:
        stored = instance.tenant and loads(instance.tenant)
    return stored or _first_sender(db, address)


def _first_sender(db: Database, address: Address) -> Tenant:
    """Return the tenant of the oldest stored message, for an actor whose row names no tenant."""
    # In the order of the mailbox's index, so that the database sorts nothing.
    messages = Message.objects.of(db, address).order_by("position", "pk")
    rows = messages.values_list("pk", "carried", "isolated_by", named=True)[:_MESSAGES_SEARCHED]
    # `isolated_by` is set in a message that was sent for a tenant.
    first = min((row for row in rows if row.isolated_by), key=lambda row: row.pk, default=None)
    return tenants.of_row(first) if first else {}


def _refusal(address: Address) -> Unauthorized:
    return Unauthorized(
        f"{address} belongs to another tenant. Put the tenant in the actor's id or, if all tenants "
        f"are meant to use one actor, set actor_shared = True on {address.actor_type}."
    )
