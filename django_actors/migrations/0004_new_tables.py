"""Adds the tables for key hashes and for the logouts of signed-cookie sessions."""

from django.db import migrations, models

from django_actors.db.fields import ExactCharField, ExactJSONField, SparseIndex, UTCDateTimeField


class Migration(migrations.Migration):
    dependencies = [
        ("django_actors", "0003_columns_and_indexes"),
    ]

    operations = [
        migrations.CreateModel(
            name="KeyHash",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.UUIDField(verbose_name="digest")),
                ("target", models.UUIDField(verbose_name="target")),
                ("finished_at", UTCDateTimeField(verbose_name="finished at")),
                ("tenant", ExactJSONField(null=True, verbose_name="tenant")),
                ("key_owner", models.UUIDField(null=True, verbose_name="key owner")),
                ("channel", ExactCharField(max_length=100, null=True, verbose_name="channel")),
                ("sender", models.UUIDField(null=True, verbose_name="sender")),
            ],
            options={
                "verbose_name": "key hash",
                "verbose_name_plural": "key hashes",
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["target", "id"], name="actors_keyhash_target"),
                    models.Index(fields=["finished_at"], name="actors_keyhash_finished"),
                    SparseIndex(
                        fields=["sender", "id"], name="actors_keyhash_from", present="sender"
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("digest",), name="actors_keyhash_digest")
                ],
            },
        ),
        migrations.CreateModel(
            name="Logout",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("login", models.UUIDField(db_index=True, verbose_name="login")),
                ("created_at", UTCDateTimeField(db_index=True, verbose_name="created at")),
            ],
            options={
                "verbose_name": "logout",
                "verbose_name_plural": "logouts",
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.AlterModelOptions(
            name="pausedchannel",
            options={
                "base_manager_name": "objects",
                "default_permissions": (),
                "permissions": (
                    ("pause_channel", "Can pause channel"),
                    ("resume_channel", "Can resume channel"),
                ),
                "verbose_name": "channel",
                "verbose_name_plural": "channels",
            },
        ),
    ]
