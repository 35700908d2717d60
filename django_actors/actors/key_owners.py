"""The owner of an idempotency key that was sent over HTTP, as the digest that is stored."""

from uuid import UUID, uuid5

from django.db.models import Model

from django_actors.identifiers import Id
from django_actors.tenant_schemas import aliases_with_schemas, schema_carrier

_OWNERS = UUID("0c8f6e0a-3b1d-4c57-9d42-7a5e91b3c6f2")


def owner_digest(owner: Model | Id | None) -> UUID | None:
    """Return what is stored for a user or another model instance, or for an id."""
    given: object = owner
    if isinstance(given, Model):
        # By its table, since a proxy model stands for the same row.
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
    return uuid5(_OWNERS, ascii((schema, *identity)))


def digest_if_user(context: object) -> UUID | None:
    """Return the digest of an authorization context that is a user, and None for any other."""
    if isinstance(context, Model) and getattr(context, "is_authenticated", False):
        return owner_digest(context)
    return None
