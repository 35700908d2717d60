from django.db import migrations, models

import django_actors.db.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="PausedChannel",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "channel",
                    django_actors.db.fields.ExactCharField(
                        max_length=100, unique=True, verbose_name="channel"
                    ),
                ),
                ("paused_at", django_actors.db.fields.UTCDateTimeField(verbose_name="paused at")),
            ],
            options={
                "verbose_name": "paused channel",
                "verbose_name_plural": "paused channels",
                "permissions": (
                    ("pause_channel", "Can pause channel"),
                    ("resume_channel", "Can resume channel"),
                ),
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Worker",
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
                (
                    "actor_types",
                    django_actors.db.fields.ExactJSONField(
                        default=list, verbose_name="actor types"
                    ),
                ),
                (
                    "channels",
                    django_actors.db.fields.ExactJSONField(default=list, verbose_name="channels"),
                ),
                ("started_at", django_actors.db.fields.UTCDateTimeField(verbose_name="started at")),
                (
                    "heartbeat_at",
                    django_actors.db.fields.UTCDateTimeField(verbose_name="last heartbeat"),
                ),
            ],
            options={
                "verbose_name": "worker",
                "verbose_name_plural": "workers",
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "reply_type",
                    django_actors.db.fields.ExactCharField(
                        max_length=100, null=True, verbose_name="reply to type"
                    ),
                ),
                (
                    "reply_id",
                    django_actors.db.fields.ExactCharField(
                        max_length=255, null=True, verbose_name="reply to id"
                    ),
                ),
                (
                    "reply_operation",
                    django_actors.db.fields.ExactCharField(
                        max_length=100, null=True, verbose_name="reply to operation"
                    ),
                ),
                ("sent_by", models.UUIDField(null=True, verbose_name="sent by")),
                ("delivery_id", models.UUIDField(unique=True, verbose_name="delivery id")),
                (
                    "channel",
                    django_actors.db.fields.ExactCharField(max_length=100, verbose_name="channel"),
                ),
                (
                    "recipient",
                    django_actors.db.fields.ExactCharField(
                        blank=True, max_length=255, verbose_name="recipient"
                    ),
                ),
                ("payload", django_actors.db.fields.ExactJSONField(verbose_name="payload")),
                (
                    "idempotency_key",
                    django_actors.db.fields.ExactCharField(
                        max_length=255, null=True, verbose_name="idempotency key"
                    ),
                ),
                ("created_at", django_actors.db.fields.UTCDateTimeField(verbose_name="created at")),
                (
                    "expires_at",
                    django_actors.db.fields.UTCDateTimeField(null=True, verbose_name="expires at"),
                ),
                (
                    "digest_key",
                    django_actors.db.fields.ExactCharField(
                        max_length=255, null=True, verbose_name="digest key"
                    ),
                ),
                ("digested", models.BooleanField(default=False, verbose_name="in a digest")),
                ("digest_id", models.UUIDField(null=True, verbose_name="digest id")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("in_flight", "In flight"),
                            ("success", "Success"),
                            ("dead", "Dead"),
                            ("suppressed", "Suppressed"),
                        ],
                        max_length=16,
                        verbose_name="status",
                    ),
                ),
                (
                    "next_attempt_at",
                    django_actors.db.fields.UTCDateTimeField(
                        null=True, verbose_name="next attempt at"
                    ),
                ),
                ("attempts", models.IntegerField(db_default=0, default=0, verbose_name="attempts")),
                (
                    "claimed_by",
                    django_actors.db.fields.ExactCharField(
                        max_length=255, null=True, verbose_name="claimed by"
                    ),
                ),
                (
                    "claimed_at",
                    django_actors.db.fields.UTCDateTimeField(null=True, verbose_name="claimed at"),
                ),
                (
                    "claim_expires_at",
                    django_actors.db.fields.UTCDateTimeField(
                        null=True, verbose_name="claim expires at"
                    ),
                ),
                (
                    "claim_count",
                    models.BigIntegerField(db_default=0, default=0, verbose_name="claims"),
                ),
                (
                    "lost_claims",
                    models.SmallIntegerField(
                        db_default=0, default=0, verbose_name="claims lost in a row"
                    ),
                ),
                (
                    "result",
                    django_actors.db.fields.ExactJSONField(null=True, verbose_name="result"),
                ),
                ("error", django_actors.db.fields.ExactTextField(null=True, verbose_name="error")),
                (
                    "finished_at",
                    django_actors.db.fields.UTCDateTimeField(null=True, verbose_name="finished at"),
                ),
            ],
            options={
                "verbose_name": "delivery",
                "verbose_name_plural": "deliveries",
                "permissions": (
                    ("retry_delivery", "Can retry delivery"),
                    ("cancel_delivery", "Can cancel delivery"),
                ),
                "default_permissions": ("view",),
                "base_manager_name": "objects",
                "indexes": [
                    django_actors.db.fields.SparseIndex(
                        fields=["status", "channel", "digested", "next_attempt_at", "id"],
                        name="actors_delivery_queue",
                        present="next_attempt_at",
                    ),
                    django_actors.db.fields.SparseIndex(
                        fields=["status", "finished_at"],
                        name="actors_delivery_end",
                        present="finished_at",
                    ),
                    django_actors.db.fields.SparseIndex(
                        fields=["digest_key", "channel", "recipient", "status", "next_attempt_at"],
                        name="actors_delivery_group",
                        present="digest_key",
                    ),
                    models.Index(fields=["recipient", "id"], name="actors_delivery_recipient"),
                    django_actors.db.fields.SparseIndex(
                        fields=["sent_by"], name="actors_delivery_sender", present="sent_by"
                    ),
                    django_actors.db.fields.SparseIndex(
                        fields=["digest_id"], name="actors_delivery_digest", present="digest_id"
                    ),
                    django_actors.db.fields.SparseIndex(
                        fields=["reply_type", "reply_id"],
                        name="actors_delivery_reply",
                        present="reply_id",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("idempotency_key", "channel", "recipient"),
                        name="actors_delivery_key",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Instance",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "actor_type",
                    django_actors.db.fields.ExactCharField(
                        max_length=100, verbose_name="actor type"
                    ),
                ),
                (
                    "actor_id",
                    django_actors.db.fields.ExactCharField(max_length=255, verbose_name="actor id"),
                ),
                ("state", django_actors.db.fields.ExactJSONField(null=True, verbose_name="state")),
                (
                    "state_version",
                    models.IntegerField(db_default=0, default=0, verbose_name="state version"),
                ),
                (
                    "remembered_keys",
                    django_actors.db.fields.ExactJSONField(
                        default=list, verbose_name="remembered keys"
                    ),
                ),
                (
                    "started_by",
                    django_actors.db.fields.ExactCharField(
                        max_length=255, null=True, verbose_name="started by"
                    ),
                ),
                (
                    "started_at",
                    django_actors.db.fields.UTCDateTimeField(null=True, verbose_name="started at"),
                ),
                ("created_at", django_actors.db.fields.UTCDateTimeField(verbose_name="created at")),
                ("updated_at", django_actors.db.fields.UTCDateTimeField(verbose_name="updated at")),
            ],
            options={
                "verbose_name": "instance",
                "verbose_name_plural": "instances",
                "permissions": (("destroy_instance", "Can destroy instance"),),
                "default_permissions": ("view",),
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(
                        fields=("actor_type", "actor_id"), name="actors_instance_key"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Message",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "reply_type",
                    django_actors.db.fields.ExactCharField(
                        max_length=100, null=True, verbose_name="reply to type"
                    ),
                ),
                (
                    "reply_id",
                    django_actors.db.fields.ExactCharField(
                        max_length=255, null=True, verbose_name="reply to id"
                    ),
                ),
                (
                    "reply_operation",
                    django_actors.db.fields.ExactCharField(
                        max_length=100, null=True, verbose_name="reply to operation"
                    ),
                ),
                ("sent_by", models.UUIDField(null=True, verbose_name="sent by")),
                ("request_id", models.UUIDField(unique=True, verbose_name="request id")),
                (
                    "actor_type",
                    django_actors.db.fields.ExactCharField(
                        max_length=100, verbose_name="actor type"
                    ),
                ),
                (
                    "actor_id",
                    django_actors.db.fields.ExactCharField(max_length=255, verbose_name="actor id"),
                ),
                (
                    "operation",
                    django_actors.db.fields.ExactCharField(
                        max_length=100, verbose_name="operation"
                    ),
                ),
                ("arguments", django_actors.db.fields.ExactJSONField(verbose_name="arguments")),
                (
                    "idempotency_key",
                    django_actors.db.fields.ExactCharField(
                        max_length=255, null=True, verbose_name="idempotency key"
                    ),
                ),
                (
                    "is_query",
                    models.BooleanField(db_default=False, default=False, verbose_name="query"),
                ),
                (
                    "is_call",
                    models.BooleanField(db_default=False, default=False, verbose_name="called"),
                ),
                (
                    "origin",
                    models.CharField(
                        choices=[
                            ("caller", "A caller"),
                            ("turn", "A turn"),
                            ("reminder", "A reminder"),
                            ("report", "A report"),
                        ],
                        db_default="caller",
                        default="caller",
                        max_length=16,
                        verbose_name="origin",
                    ),
                ),
                ("created_at", django_actors.db.fields.UTCDateTimeField(verbose_name="created at")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("scheduled", "Scheduled"),
                            ("pending", "Pending"),
                            ("completed", "Completed"),
                            ("rejected", "Rejected"),
                            ("dead", "Dead"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=16,
                        verbose_name="status",
                    ),
                ),
                ("position", models.BigIntegerField(null=True, verbose_name="position")),
                ("ready", models.SmallIntegerField(null=True, verbose_name="ready")),
                (
                    "queued_at",
                    django_actors.db.fields.UTCDateTimeField(null=True, verbose_name="queued at"),
                ),
                (
                    "due_at",
                    django_actors.db.fields.UTCDateTimeField(null=True, verbose_name="due at"),
                ),
                (
                    "reminder",
                    django_actors.db.fields.ExactCharField(
                        max_length=255, null=True, verbose_name="reminder"
                    ),
                ),
                (
                    "schedule",
                    django_actors.db.fields.ExactJSONField(null=True, verbose_name="schedule"),
                ),
                ("attempts", models.IntegerField(db_default=0, default=0, verbose_name="attempts")),
                ("max_attempts", models.IntegerField(null=True, verbose_name="maximum attempts")),
                (
                    "conflicts",
                    models.IntegerField(db_default=0, default=0, verbose_name="conflicts"),
                ),
                ("crashes", models.SmallIntegerField(null=True, verbose_name="crashes")),
                (
                    "result",
                    django_actors.db.fields.ExactJSONField(null=True, verbose_name="result"),
                ),
                ("error", django_actors.db.fields.ExactJSONField(null=True, verbose_name="error")),
                (
                    "rejection",
                    django_actors.db.fields.ExactJSONField(null=True, verbose_name="rejection"),
                ),
                (
                    "finished_at",
                    django_actors.db.fields.UTCDateTimeField(null=True, verbose_name="finished at"),
                ),
            ],
            options={
                "verbose_name": "message",
                "verbose_name_plural": "messages",
                "permissions": (
                    ("retry_message", "Can retry message"),
                    ("cancel_message", "Can cancel message"),
                ),
                "default_permissions": ("view",),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(
                        fields=["actor_type", "actor_id", "position", "id"],
                        name="actors_message_mailbox",
                    ),
                    models.Index(fields=["status", "finished_at"], name="actors_message_status"),
                    django_actors.db.fields.SparseIndex(
                        fields=["ready", "actor_type", "actor_id"],
                        name="actors_message_ready",
                        present="ready",
                    ),
                    django_actors.db.fields.SparseIndex(
                        fields=["status", "actor_type", "queued_at"],
                        name="actors_message_backlog",
                        present="queued_at",
                    ),
                    django_actors.db.fields.SparseIndex(
                        fields=["sent_by"], name="actors_message_sender", present="sent_by"
                    ),
                    django_actors.db.fields.SparseIndex(
                        fields=["due_at", "id"], name="actors_message_due", present="due_at"
                    ),
                    django_actors.db.fields.SparseIndex(
                        fields=["actor_type", "actor_id", "reminder"],
                        name="actors_message_reminder",
                        present="reminder",
                    ),
                    django_actors.db.fields.SparseIndex(
                        fields=["reply_type", "reply_id"],
                        name="actors_message_reply",
                        present="reply_id",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("idempotency_key", "actor_type", "actor_id"),
                        name="actors_message_key",
                    )
                ],
            },
        ),
    ]
