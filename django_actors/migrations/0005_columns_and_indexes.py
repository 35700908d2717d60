"""Adds nullable columns, defaults and indexes, while release 0.2's web processes go on writing.

No step rewrites a table. Each step commits by itself, and can be run again after an interruption.
"""

from django.db import migrations, models

from django_actors.db.fields import (
    DeadIndex,
    ExactCharField,
    ExactJSONField,
    ExactTextField,
    SparseIndex,
    UTCDateTimeField,
)
from django_actors.db.migrating import (
    AddFieldOnce,
    AddIndexOnline,
    CompressQuickly,
    SetDefaultInPlace,
)


class Migration(migrations.Migration):
    atomic = False

    dependencies = [
        ("django_actors", "0004_new_tables"),
    ]

    operations = [
        AddFieldOnce(
            model_name="delivery",
            name="mail_address",
            field=ExactCharField(
                db_default=models.Value("*"), max_length=255, null=True, verbose_name="mail address"
            ),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="progress",
            field=ExactJSONField(null=True, verbose_name="progress"),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="timed_out_at",
            field=UTCDateTimeField(null=True, verbose_name="timed out at"),
        ),
        AddFieldOnce(
            model_name="delivery",
            name="result_fields_set",
            field=ExactJSONField(null=True, verbose_name="fields set in the result"),
        ),
        AddFieldOnce(
            model_name="instance",
            name="tenant",
            field=ExactJSONField(null=True, verbose_name="tenant"),
        ),
        AddFieldOnce(
            model_name="message",
            name="concerns",
            field=models.UUIDField(null=True, verbose_name="concerns"),
        ),
        AddFieldOnce(
            model_name="message",
            name="erased_arguments",
            field=ExactTextField(null=True, verbose_name="arguments once erased"),
        ),
        AddFieldOnce(
            model_name="message",
            name="key_owner",
            field=models.UUIDField(null=True, verbose_name="key owner"),
        ),
        AddFieldOnce(
            model_name="message",
            name="result_fields_set",
            field=ExactJSONField(null=True, verbose_name="fields set in the result"),
        ),
        AddFieldOnce(
            model_name="schedule",
            name="target",
            field=ExactJSONField(null=True, verbose_name="target"),
        ),
        AddFieldOnce(
            model_name="schedule",
            name="settings_module",
            field=ExactTextField(null=True, verbose_name="settings module"),
        ),
        AddFieldOnce(
            model_name="schedule",
            name="removed_at",
            field=UTCDateTimeField(null=True, verbose_name="removed at"),
        ),
        AddFieldOnce(
            model_name="worker",
            name="stopping_at",
            field=UTCDateTimeField(null=True, verbose_name="stopping since"),
        ),
        # Release 0.2 leaves these two counts out of its INSERTs, so from here on they start at 0.
        # The next migration fills them in for the rows that exist.
        SetDefaultInPlace(
            model_name="delivery",
            name="unsent_claims",
            field=models.BigIntegerField(
                db_default=models.Value(0), null=True, verbose_name="claims given back"
            ),
        ),
        SetDefaultInPlace(
            model_name="instance",
            name="revision",
            field=models.BigIntegerField(
                db_default=models.Value(0), null=True, verbose_name="revision"
            ),
        ),
        # This default stops new NULLs only once 0.2 has gone, because 0.2's `bulk()` inserts an
        # explicit NULL for priority 0. So the existing NULLs are left for a later release to fill.
        SetDefaultInPlace(
            model_name="message",
            name="priority",
            field=models.SmallIntegerField(
                db_default=models.Value(0), null=True, verbose_name="priority"
            ),
        ),
        AddIndexOnline(
            model_name="delivery",
            index=DeadIndex(
                fields=["status", "channel", "recipient", "id"], name="actors_delivery_dead"
            ),
        ),
        AddIndexOnline(
            model_name="delivery",
            index=SparseIndex(
                fields=["order_key", "id"], name="actors_delivery_order", present="order_key"
            ),
        ),
        AddIndexOnline(
            model_name="delivery",
            index=SparseIndex(
                fields=["mail_address", "id"], name="actors_delivery_mail", present="mail_address"
            ),
        ),
        AddIndexOnline(
            model_name="message",
            index=DeadIndex(
                fields=["status", "actor_type", "finished_at"], name="actors_message_dead"
            ),
        ),
        AddIndexOnline(
            model_name="message",
            index=SparseIndex(
                fields=["concerns", "id"], name="actors_message_concerns", present="concerns"
            ),
        ),
        # Each turn with a key rewrites the first column, and most turns the second.
        CompressQuickly(model_name="instance", name="remembered_keys"),
        CompressQuickly(model_name="instance", name="state"),
        AddIndexOnline(
            model_name="message",
            index=SparseIndex(
                fields=["priority", "actor_type", "due_at", "id"],
                name="actors_message_due_group",
                present="due_at",
            ),
        ),
        AddIndexOnline(
            model_name="message",
            index=SparseIndex(
                fields=["actor_id", "actor_type", "due_at"],
                name="actors_message_due_actor",
                present="due_at",
            ),
        ),
    ]
