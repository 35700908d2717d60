from django.db import migrations, models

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
        AddIndexOnline(
            model_name="delivery",
            index=django_actors.db.fields.SparseIndex(
                fields=["sender", "id"], name="actors_delivery_from", present="sender"
            ),
        ),
        AddIndexOnline(
            model_name="instance",
            index=models.Index(
                fields=["actor_type", "seen_at", "created_at", "id"], name="actors_instance_idle"
            ),
        ),
        AddIndexOnline(
            model_name="message",
            index=django_actors.db.fields.SparseIndex(
                fields=["sender", "id"], name="actors_message_from", present="sender"
            ),
        ),
    ]
