from django.db import migrations, models

import django_actors.db.fields
from django_actors.db.migrating import AddFieldOnce, AddIndexOnline


class Migration(migrations.Migration):
    """Each new column is nullable, so no database rewrites a table, and 0.1 can go on writing.

    One transaction over several tables could deadlock with a turn, and PostgreSQL builds an index
    online only outside one. So each step commits, and can be run again.
    """

    atomic = False

    dependencies = [
        ("django_actors", "0002_new_tables"),
    ]

    operations = [
        AddFieldOnce(
            model_name="delivery",
            name="attempted_at",
            field=django_actors.db.fields.UTCDateTimeField(
                null=True, verbose_name="last attempted at"
            ),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="attempted_by",
            field=django_actors.db.fields.ExactCharField(
                max_length=255, null=True, verbose_name="last attempted by"
            ),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="carried",
            field=django_actors.db.fields.ExactJSONField(null=True, verbose_name="carried values"),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="convoy",
            field=models.BigIntegerField(null=True, verbose_name="convoy"),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="failures",
            field=django_actors.db.fields.ExactJSONField(null=True, verbose_name="failures"),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="fairness_key",
            field=django_actors.db.fields.ExactCharField(
                db_default=models.Value(""), max_length=255, null=True, verbose_name="fairness key"
            ),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="fields_set",
            field=django_actors.db.fields.ExactJSONField(null=True, verbose_name="fields set"),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="interrupted_at",
            field=django_actors.db.fields.UTCDateTimeField(
                null=True, verbose_name="interrupted at"
            ),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="isolated_by",
            field=django_actors.db.fields.ExactTextField(null=True, verbose_name="isolated by"),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="order_key",
            field=django_actors.db.fields.ExactCharField(
                max_length=255, null=True, verbose_name="order key"
            ),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="priority",
            field=models.SmallIntegerField(
                db_default=models.Value(0), null=True, verbose_name="priority"
            ),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="reply_arguments",
            field=django_actors.db.fields.ExactJSONField(
                null=True, verbose_name="reply to arguments"
            ),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="sender",
            field=models.UUIDField(null=True, verbose_name="sender"),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="trace",
            field=django_actors.db.fields.ExactTextField(null=True, verbose_name="trace"),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="track",
            field=models.BigIntegerField(
                db_default=models.Value(0), null=True, verbose_name="track"
            ),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="unsent_claims",
            field=models.BigIntegerField(null=True, verbose_name="claims given back"),
        ),
        AddFieldOnce(
            model_name="instance",
            name="fields_set",
            field=django_actors.db.fields.ExactJSONField(null=True, verbose_name="fields set"),
        ),
        AddFieldOnce(
            model_name="instance",
            name="revision",
            field=models.BigIntegerField(null=True, verbose_name="revision"),
        ),
        AddFieldOnce(
            model_name="instance",
            name="seen_at",
            field=django_actors.db.fields.UTCDateTimeField(null=True, verbose_name="seen at"),
        ),
        AddFieldOnce(
            model_name="instance",
            name="started_turns",
            field=models.SmallIntegerField(null=True, verbose_name="started turns"),
        ),
        AddFieldOnce(
            model_name="message",
            name="carried",
            field=django_actors.db.fields.ExactJSONField(null=True, verbose_name="carried values"),
        ),
        AddFieldOnce(
            model_name="message",
            name="fields_set",
            field=django_actors.db.fields.ExactJSONField(null=True, verbose_name="fields set"),
        ),
        AddFieldOnce(
            model_name="message",
            name="isolated_by",
            field=django_actors.db.fields.ExactTextField(null=True, verbose_name="isolated by"),
        ),
        AddFieldOnce(
            model_name="message",
            name="priority",
            field=models.SmallIntegerField(null=True, verbose_name="priority"),
        ),
        AddFieldOnce(
            model_name="message",
            name="reply_arguments",
            field=django_actors.db.fields.ExactJSONField(
                null=True, verbose_name="reply to arguments"
            ),
        ),
        AddFieldOnce(
            model_name="message",
            name="sender",
            field=models.UUIDField(null=True, verbose_name="sender"),
        ),
        AddFieldOnce(
            model_name="message",
            name="trace",
            field=django_actors.db.fields.ExactTextField(null=True, verbose_name="trace"),
        ),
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
            index=django_actors.db.fields.SparseIndex(
                fields=["actor_type", "seen_at", "created_at", "id"],
                name="actors_instance_idle",
                present="created_at",
            ),
        ),
        AddIndexOnline(
            model_name="message",
            index=django_actors.db.fields.SparseIndex(
                fields=["sender", "id"], name="actors_message_from", present="sender"
            ),
        ),
    ]
