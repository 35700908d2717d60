"""Tell tenants apart, so that one tenant cannot use another's actors, messages or deliveries.

A *carrier* takes a value, such as the language, from the sender of some work to where the work
runs. An *isolating* carrier's value says which tenant the work belongs to. So a `Tenant` here is a
mapping from the names of isolating carriers to their values. Code outside any tenant has an empty
mapping, and may use everything.
"""

from collections.abc import Mapping
from typing import Any

from django_actors.carried import Carried, Values, active_carriers, capture, isolating_names
from django_actors.codec import same
from django_actors.exceptions import IdempotencyConflict
from django_actors.tenant_schemas import schema_carrier

Tenant = Mapping[str, Any]


def current() -> Tenant:
    """Return the tenant that the calling code runs in."""
    return of_carried(capture())


def of_carried(carried: Carried) -> Tenant:
    """Return the tenant that sends work with these carried values."""
    return _isolating_values(carried.values, carried.isolated_by) if carried.isolated_by else {}


def of_row(row: Any) -> Tenant:
    """Return the tenant that sent a stored message or delivery."""
    return _isolating_values(row.carried or {}, row.isolated_by)


def sender_of(row: Any) -> Tenant:
    """Like `of_row`, but count django-tenants' public schema as a tenant too.

    Use it where a tenant must not cancel, erase or resend work that was sent from the public
    schema.
    """
    return _with_schema(row.carried or {}, row.isolated_by)


def _with_schema(values: Values, isolated_by: str | None) -> Tenant:
    """Return the tenant, with the carried schema included even if that is the public schema."""
    tenant, schema = _isolating_values(values, isolated_by), values.get(schema_carrier.name)
    return {schema_carrier.name: schema, **tenant} if schema else tenant


def _isolating_values(values: Values, isolated_by: str | None) -> Tenant:
    # An erased report has lost its values. Its actor's tenant then decides who may see it.
    return {name: values[name] for name in isolating_names(isolated_by) if name in values}


def differ(one: Tenant, other: Tenant | None) -> bool:
    """Whether these are two different tenants. An empty tenant differs from none.

    Only the carriers that both have are compared, since a project can add a carrier at any time. If
    they have no carrier in common, the project has replaced a carrier. They then count as one
    tenant only if all their values are equal.
    """
    if not (one and other):
        return False
    if common := one.keys() & other.keys():
        return any(not same(one[name], other[name]) for name in common)
    return not all(same(own, theirs) for own in one.values() for theirs in other.values())


def require_same_sender(stored: Tenant, sent: Carried, key: object) -> None:
    """Refuse a resent idempotency key unless it comes from the tenant that first sent it.

    `stored` is `sender_of` the first send, and `sent` is what the resend carries. Without this
    check a second tenant would get the first one's result, and its own work would not run.
    """
    sender = _with_schema(sent.values, sent.isolated_by)
    names = {carrier.name for carrier in active_carriers()} & {*stored, *sender}
    if schema_carrier.name not in stored:
        # The first send has no schema to compare: it was stored before schemas were carried.
        names.discard(schema_carrier.name)
    changed = sorted(name for name in names if not same(stored.get(name), sender.get(name)))
    if changed or differ(stored, sender):
        raise IdempotencyConflict(
            f"The idempotency key {key!r} has been used here with another value of the carrier "
            f"{(changed or list(stored))[0]!r}. Make that value a part of the id or the key."
        )
