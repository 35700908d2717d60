"""Hash the owner of an idempotency key that was sent over HTTP.

Clients choose their own keys. A message therefore stores who sent its key, so that another user who
sends or looks up the same key does not get the first user's result.
"""

from uuid import UUID, uuid5

from django.db.models import Model

from django_actors.identifiers import Id
from django_actors.tenant_schemas import aliases_with_schemas, schema_carrier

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
