"""Run work in the PostgreSQL schema of its sender, in a project that uses django-tenants.

django-tenants keeps the current tenant's schema on the database connection, so a worker or another
thread does not have it. `SchemaCarrier` stores the schema's name with each message and delivery,
and `switch_schemas` sets the schemas of a thread's connections.

The library imports django-tenants only in a project that uses its database backend.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

from django.conf import settings
from django.db import connections
from django.utils.functional import SimpleLazyObject

from django_actors.carriers import Carrier
from django_actors.exceptions import NonRetryableError

#: For each database alias, the arguments of django-tenants' `set_tenant`.
Schemas = dict[str, tuple[Any, bool]]


@cache
def aliases_with_schemas() -> list[str]:
    """Return the aliases of the databases that use django-tenants' backend."""
    return [each.alias for each in connections.all() if hasattr(each, "set_schema_to_public")]


def public_schema_name() -> str:
    """Return the name of django-tenants' shared schema, which belongs to no tenant."""
    return getattr(settings, "PUBLIC_SCHEMA_NAME", "public")


def current_schemas() -> Schemas:
    """Return the schemas that this thread's connections are set to."""
    found: dict[str, Any] = {alias: connections[alias] for alias in aliases_with_schemas()}
    return {alias: (each.tenant, each.include_public_schema) for alias, each in found.items()}


def switch_schemas(schemas: Schemas) -> None:
    """Set the schemas of this thread's connections. An alias that is left out becomes public."""
    for alias in aliases_with_schemas():
        connection: Any = connections[alias]
        if alias in schemas:
            connection.set_tenant(*schemas[alias])
        else:
            connection.set_schema_to_public()


class SchemaCarrier(Carrier):
    """Runs work in the schema of its sender. It is active whenever django-tenants' backend is.

    The public schema's name is stored too, although the public schema is no tenant. So a row with
    no value is known to have been stored before this carrier was active.
    """

    name = "django_actors:schema"
    isolates = True

    def capture(self) -> str:
        public = public_schema_name()
        names = (tenant.schema_name for tenant, _ in current_schemas().values())
        return next((name for name in names if name != public), public)

    def restore(self, value: str | None) -> AbstractContextManager[object]:
        if value is None or value == self.capture():
            return nullcontext()
        return _in_schema(value)


schema_carrier = SchemaCarrier()


@contextmanager
def _in_schema(name: str) -> Iterator[None]:
    """Set this thread's connections to the schema inside the block."""
    if name != public_schema_name():
        _require_schema(name)
    # Most work needs only the schema's name, so the tenant's row is read on first use.
    tenant = SimpleLazyObject(partial(_read_tenant, name))
    # Assigning the attribute in the usual way would evaluate the lazy object.
    tenant.__dict__["schema_name"] = name
    before = current_schemas()
    try:
        switch_schemas(dict.fromkeys(before, (tenant, True)))
        yield
    finally:
        switch_schemas(before)


def _require_schema(name: str) -> None:
    """Refuse a schema that is gone, since PostgreSQL would use the public tables in its place."""
    from django_tenants.utils import schema_exists

    if not any(schema_exists(name, alias) for alias in aliases_with_schemas()):
        raise NonRetryableError(
            f"This work was sent by the tenant with the schema {name!r}, which does not exist."
        )


def _read_tenant(name: str) -> Any:
    """Return the schema's tenant row or, without one, the stand-in that `schema_context` uses."""
    from django_tenants.postgresql_backend.base import FakeTenant
    from django_tenants.utils import get_tenant_model

    return get_tenant_model()._base_manager.filter(schema_name=name).first() or FakeTenant(name)
