"""Rewrite the admin log entries of release 0.1, so that the admin's History still finds them."""

from hashlib import sha256
from typing import Any

from django.apps import apps as installed_apps
from django.db import migrations

_ENTRIES_IN_A_BATCH = 500


def identify_entries_by_name(apps: Any, editor: Any) -> None:
    """Set the `object_id` of each entry about an actor or a channel to the hash of its name.

    Release 0.1 stored a primary key there, or nothing, and had the name only in `object_repr`.
    Later releases store the hash, so their entries are left as they are.
    """
    try:
        log_entry = apps.get_model("admin", "LogEntry")
    except LookupError:
        # The admin's migrations have not run on this database.
        return
    if log_entry._meta.db_table not in editor.connection.introspection.table_names():
        return
    log = log_entry.objects.using(editor.connection.alias)
    old_entries = (
        log.filter(
            content_type__app_label="django_actors",
            content_type__model__in=["instance", "pausedchannel"],
        )
        .exclude(object_id__regex="^[0-9a-f]{64}$")
        .only("object_repr")
        .order_by("pk")
    )
    last_id = 0
    while batch := list(old_entries.filter(pk__gt=last_id)[:_ENTRIES_IN_A_BATCH]):
        for entry in batch:
            entry.object_id = sha256(entry.object_repr.encode()).hexdigest()
        log.bulk_update(batch, ["object_id"])
        last_id = batch[-1].pk


class RunWhereTheAdminLogIs(migrations.RunPython):
    """Runs on the databases where the routers allow the admin's tables, and not the library's."""

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        if installed_apps.is_installed("django.contrib.admin"):
            super().database_forwards("admin", editor, before, after)


class Migration(migrations.Migration):
    """Each batch commits by itself, and the migration can be run again if it is cut short.

    It does not depend on the admin's migrations, because a project need not install the admin.
    """

    atomic = False

    dependencies = [
        ("django_actors", "0006_key_hashes_and_tenants"),
    ]

    operations = [
        RunWhereTheAdminLogIs(
            identify_entries_by_name, migrations.RunPython.noop, hints={"model_name": "logentry"}
        ),
    ]
