"""Remove a purged actor's id from Django's admin log (`LogEntry`), as the last step of a purge.

`admin/history.py` writes an entry for each action of an operator. The entry's `object_repr` names
the actor, and an actor's id may itself be personal data, such as an email address.
"""

from typing import Any

from django.apps import apps
from django.db import connections, router

from django_actors.db import Database
from django_actors.identifiers import Address
from django_actors.tenant_schemas import public_schema_name, schema_carrier

#: Separates the parts of an entry's `object_repr`: the row's name, the action, the database alias.
SEPARATOR = " · "
#: An entry shortens a long name, but always keeps at least this many characters.
_SHORTEST_NAME = 100
#: The `max_length` of `LogEntry.object_repr`.
_MAX_REPR_LENGTH = 200


def purged_name(actor_type: str) -> str:
    """Return the name that log entries show for a purged actor."""
    return f"{actor_type} (purged)"


def forget_actor_id(db: Database, address: Address) -> int:
    """Remove the id from the entries about the actor and its messages. Return how many changed."""
    if not apps.is_installed("django.contrib.admin"):
        return 0
    model, count = apps.get_model("admin", "LogEntry"), 0
    alias = router.db_for_write(model)
    # With django-tenants, the tenant's schema and the public one may each have a log, or none.
    for schema in {schema_carrier.capture(), public_schema_name()}:
        with schema_carrier.restore(schema):
            if model._meta.db_table in connections[alias].introspection.table_names():
                count += _rename_entries(model.objects.using(alias), db.alias, address)
    return count


def _rename_entries(log: Any, alias: str, address: Address) -> int:
    """Replace the actor's name in each entry's `object_repr`, and return how many entries changed.

    An entry has the row's name, the action and, if there are several databases, the alias:

        Cart('c1') · Destroyed · eu    becomes    Cart (purged) · Destroyed · eu

    A long name is stored shortened, and ends in "…". An entry with another alias is about another
    database's actor, and stays.
    """
    name, count = str(address), 0
    entries = log.filter(
        content_type__app_label="django_actors",
        content_type__model__in=["instance", "message"],
        object_repr__startswith=name[:_SHORTEST_NAME],
    )
    for id_, text in list(entries.values_list("pk", "object_repr")):
        start_of_name, ellipsis, after_name = text.rpartition("…")
        if text.startswith(name):
            after_name = text.removeprefix(name)
        elif not (ellipsis and name.startswith(start_of_name)):
            continue
        # The parts are: a message's ".operation" or nothing, the action, and perhaps the alias.
        entry_alias = after_name.split(SEPARATOR)[2:]
        if entry_alias in ([], [alias]):
            renamed = f"{purged_name(address.actor_type)}{after_name}"
            count += log.filter(pk=id_).update(object_repr=renamed[:_MAX_REPR_LENGTH])
    return count
