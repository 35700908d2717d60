from django.db import migrations

import django_actors.db.fields
from django_actors.db.migrating import AddIndexOnline


class Migration(migrations.Migration):
    """Apart from the columns: PostgreSQL builds an index online only outside a transaction."""

    atomic = False

    dependencies = [
        ("django_actors", "0002_next_release"),
    ]

    operations = [
        AddIndexOnline(
            model_name="delivery",
            index=django_actors.db.fields.PendingIndex(
                fields=["status", "channel", "digested", "track", "next_attempt_at", "id"],
                name="actors_delivery_track",
            ),
        ),
        AddIndexOnline(
            model_name="delivery",
            index=django_actors.db.fields.SparseIndex(
                fields=["convoy", "id"], name="actors_delivery_convoy", present="convoy"
            ),
        ),
    ]
