"""Removing a purged actor's id from Django's admin log, which the admin shows as History."""

from typing import Any

from django.apps import apps
from django.db import connections, router

from django_actors.db import Database
from django_actors.identifiers import Address
from django_actors.tenant_schemas import public_schema_name, schema_carrier

#: In an entry's `object_repr`, between the row's name, the action and the database's alias.
SEPARATOR = " · "
#: An entry shortens a long name, but never to less than this.
_SHORTEST_NAME = 100


def purged_name(actor_type: str) -> str:
    return f"{actor_type} (purged)"


def forget_actor_id(db: Database, address: Address) -> int:
    """Rename the entries on the actor and on its messages, and return how many there were."""
    if not apps.is_installed("django.contrib.admin"):
        return 0
    model, count = apps.get_model("admin", "LogEntry"), 0
    alias = router.db_for_write(model)
    # With django-tenants, the tenant's schema and the public one may each have a log, or none.
    for schema in {schema_carrier.capture(), public_schema_name()}:
        with schema_carrier.restore(schema):
            if model._meta.db_table in connections[alias].introspection.table_names():
                count += _rename(model.objects.using(alias), db.alias, address)
    return count


def _rename(log: Any, alias: str, address: Address) -> int:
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
        if after_name.split(SEPARATOR)[2:] in ([], [alias]):
            renamed = f"{purged_name(address.actor_type)}{after_name}"
            count += log.filter(pk=id_).update(object_repr=renamed[:200])
    return count
