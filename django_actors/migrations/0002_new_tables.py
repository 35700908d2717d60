from django.db import migrations, models

import django_actors.db.fields


class Migration(migrations.Migration):
    """It touches no table of 0.1's."""

    dependencies = [
        ("django_actors", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Gate",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "channel",
                    django_actors.db.fields.ExactCharField(max_length=100, verbose_name="channel"),
                ),
                ("share", models.BigIntegerField(verbose_name="share")),
                ("last_start", models.BigIntegerField(verbose_name="last start")),
            ],
            options={
                "verbose_name": "gate",
                "verbose_name_plural": "gates",
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="PrunedKey",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("instance_id", models.BigIntegerField(verbose_name="instance")),
                (
                    "idempotency_key",
                    django_actors.db.fields.ExactCharField(
                        max_length=255, verbose_name="idempotency key"
                    ),
                ),
                ("sender", models.UUIDField(verbose_name="sender")),
            ],
            options={
                "verbose_name": "pruned key",
                "verbose_name_plural": "pruned keys",
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    django_actors.db.fields.ExactCharField(
                        max_length=255, unique=True, verbose_name="name"
                    ),
                ),
                ("created_at", django_actors.db.fields.UTCDateTimeField(verbose_name="created at")),
                (
                    "last_run_at",
                    django_actors.db.fields.UTCDateTimeField(null=True, verbose_name="last run at"),
                ),
                ("runs", django_actors.db.fields.ExactTextField(verbose_name="runs")),
                ("timing", django_actors.db.fields.ExactJSONField(verbose_name="timing")),
                (
                    "next_run_at",
                    django_actors.db.fields.UTCDateTimeField(null=True, verbose_name="next run at"),
                ),
                (
                    "declared_at",
                    django_actors.db.fields.UTCDateTimeField(verbose_name="declared at"),
                ),
            ],
            options={
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Vacancy",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "channel",
                    django_actors.db.fields.ExactCharField(max_length=100, verbose_name="channel"),
                ),
                ("convoy", models.BigIntegerField(verbose_name="convoy")),
            ],
            options={
                "verbose_name": "vacancy",
                "verbose_name_plural": "vacancies",
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.AlterModelOptions(
            name="delivery",
            options={
                "base_manager_name": "objects",
                "default_permissions": ("view",),
                "permissions": (
                    ("retry_delivery", "Can retry delivery"),
                    ("cancel_delivery", "Can cancel delivery"),
                    ("erase_delivery", "Can erase delivery"),
                ),
                "verbose_name": "delivery",
                "verbose_name_plural": "deliveries",
            },
        ),
        migrations.AlterModelOptions(
            name="instance",
            options={
                "base_manager_name": "objects",
                "default_permissions": ("view",),
                "permissions": (
                    ("destroy_instance", "Can destroy instance"),
                    ("purge_instance", "Can purge instance"),
                ),
                "verbose_name": "instance",
                "verbose_name_plural": "instances",
            },
        ),
        migrations.AddConstraint(
            model_name="gate",
            constraint=models.UniqueConstraint(fields=("channel", "share"), name="actors_gate_key"),
        ),
        migrations.AddIndex(
            model_name="prunedkey",
            index=models.Index(fields=["instance_id"], name="actors_prunedkey_instance"),
        ),
        migrations.AddIndex(
            model_name="prunedkey",
            index=models.Index(fields=["sender", "id"], name="actors_prunedkey_from"),
        ),
    ]
