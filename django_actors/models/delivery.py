from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import ClassVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.db import database
from django_actors.db.fields import (
    DeadIndex,
    ExactCharField,
    ExactJSONField,
    ExactTextField,
    PendingIndex,
    SparseIndex,
    UTCDateTimeField,
)
from django_actors.identifiers import MAX_ID_LENGTH, MAX_NAME_LENGTH
from django_actors.models.managers import PrimaryManager
from django_actors.models.reporting import Reporting
from django_actors.records import ClaimedDelivery, DeliveryStatus
from django_actors.templating import alters_data
from django_actors.timing import clock

#: The `mail_address` of a row whose addresses `erase` must read from its recipient and payload: a
#: mail with copies, or any row that release 0.1 or 0.2 stored. It is the column's default.
UNINDEXED = "*"


@alters_data("claim", "claim_digest")
class DeliveryManager(PrimaryManager["Delivery"]):
    def claim(
        self,
        *,
        node_id: str,
        limit: int = 10,
        ttl: clock.Duration = timedelta(seconds=60),
        now: datetime | None = None,
        channels: Iterable[str] | None = None,
    ) -> list[ClaimedDelivery]:
        """Take due deliveries, and those whose claim has expired, in the order of a worker.

        No two callers get one row. It keeps to the limits that this process has declared for each
        channel, and counts as a start. `now` is for tests, and replaces every clock in this call.
        """
        from django_actors.deliveries.manual_claim import claim_manually

        return claim_manually(database(self._db), node_id, limit, ttl, channels, now, digests=False)

    def claim_digest(
        self,
        *,
        node_id: str,
        limit: int = 10,
        ttl: clock.Duration = timedelta(seconds=60),
        now: datetime | None = None,
        channels: Iterable[str] | None = None,
    ) -> list[ClaimedDelivery]:
        """Like `claim`, for whole digests. `limit` counts digests; the list is flat."""
        from django_actors.deliveries.manual_claim import claim_manually

        return claim_manually(database(self._db), node_id, limit, ttl, channels, now, digests=True)


class Delivery(Reporting):
    """Something slow or external, sent outside any transaction, at least once."""

    delivery_id = models.UUIDField(_("delivery id"), unique=True)
    channel = ExactCharField(_("channel"), max_length=MAX_NAME_LENGTH)
    recipient = ExactCharField(_("recipient"), max_length=MAX_ID_LENGTH, blank=True)
    # For `erase`: a mail's normalised address, `UNINDEXED`, or NULL on other channels.
    mail_address = ExactCharField(
        _("mail address"), max_length=MAX_ID_LENGTH, null=True, db_default=models.Value(UNINDEXED)
    )
    payload = ExactJSONField(_("payload"))
    # Of the pydantic models in a typed payload. `codec.fields_set` explains it.
    fields_set = ExactJSONField(_("fields set"), null=True)
    idempotency_key = ExactCharField(_("idempotency key"), max_length=MAX_ID_LENGTH, null=True)
    created_at = UTCDateTimeField(_("created at"))
    expires_at = UTCDateTimeField(_("expires at"), null=True)

    digest_key = ExactCharField(_("digest key"), max_length=MAX_ID_LENGTH, null=True)
    # Whether it has a digest key, in a form that can lead an index.
    digested = models.BooleanField(_("in a digest"), default=False)
    # Given by the first claim, which seals the digest.
    digest_id = models.UUIDField(_("digest id"), null=True)

    # Those with a default are never NULL. That they may be, and `Value`, spare SQLite a table copy.
    priority = models.SmallIntegerField(_("priority"), null=True, db_default=models.Value(0))
    fairness_key = ExactCharField(
        _("fairness key"), max_length=MAX_ID_LENGTH, null=True, db_default=models.Value("")
    )
    order_key = ExactCharField(_("order key"), max_length=MAX_ID_LENGTH, null=True)
    # Where it stands while it is pending. `db.tracks` explains the numbers.
    track = models.BigIntegerField(_("track"), null=True, db_default=models.Value(0))
    # Set while one with an order key is unfinished. `db.convoys` explains the numbers.
    convoy = models.BigIntegerField(_("convoy"), null=True)

    status = models.CharField(_("status"), max_length=16, choices=DeliveryStatus)
    # NULL once it has finished.
    next_attempt_at = UTCDateTimeField(_("next attempt at"), null=True)
    attempts = models.IntegerField(_("attempts"), default=0, db_default=0)

    claimed_by = ExactCharField(_("claimed by"), max_length=MAX_ID_LENGTH, null=True)
    claimed_at = UTCDateTimeField(_("claimed at"), null=True)
    claim_expires_at = UTCDateTimeField(_("claim expires at"), null=True)
    # Never resets, since two claims can share node and instant.
    claim_count = models.BigIntegerField(_("claims"), default=0, db_default=0)
    lost_claims = models.SmallIntegerField(_("claims lost in a row"), default=0, db_default=0)
    # Claims that a worker gave back before the channel saw them. NULL stands for 0.
    unsent_claims = models.BigIntegerField(_("claims given back"), null=True)
    # When its running send was asked to stop.
    interrupted_at = UTCDateTimeField(_("interrupted at"), null=True)
    # The claim under which the last acked attempt was made.
    attempted_by = ExactCharField(_("last attempted by"), max_length=MAX_ID_LENGTH, null=True)
    attempted_at = UTCDateTimeField(_("last attempted at"), null=True)

    # The last ten, oldest first. `deliveries.failures` has their keys.
    failures = ExactJSONField(_("failures"), null=True)
    result = ExactJSONField(_("result"), null=True)
    # Like `fields_set`, for the result.
    result_fields_set = ExactJSONField(_("fields set in the result"), null=True)
    error = ExactTextField(_("error"), null=True)
    finished_at = UTCDateTimeField(_("finished at"), null=True)

    objects: ClassVar[DeliveryManager] = DeliveryManager()

    class Meta:
        verbose_name = _("delivery")
        verbose_name_plural = _("deliveries")
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = (
            ("retry_delivery", "Can retry delivery"),
            ("cancel_delivery", "Can cancel delivery"),
            ("erase_delivery", "Can erase delivery"),
        )
        constraints = (
            models.UniqueConstraint(
                fields=["idempotency_key", "channel", "recipient"], name="actors_delivery_key"
            ),
        )
        indexes = (
            SparseIndex(
                fields=["status", "channel", "digested", "next_attempt_at", "id"],
                present="next_attempt_at",
                name="actors_delivery_queue",
            ),
            PendingIndex(
                fields=["status", "channel", "digested", "track", "next_attempt_at", "id"],
                name="actors_delivery_track",
            ),
            SparseIndex(fields=["convoy", "id"], present="convoy", name="actors_delivery_convoy"),
            SparseIndex(
                fields=["status", "finished_at"], present="finished_at", name="actors_delivery_end"
            ),
            DeadIndex(fields=["status", "channel", "recipient", "id"], name="actors_delivery_dead"),
            SparseIndex(
                fields=["order_key", "id"], present="order_key", name="actors_delivery_order"
            ),
            SparseIndex(
                fields=["digest_key", "channel", "recipient", "status", "next_attempt_at"],
                present="digest_key",
                name="actors_delivery_group",
            ),
            models.Index(fields=["recipient", "id"], name="actors_delivery_recipient"),
            SparseIndex(
                fields=["mail_address", "id"], present="mail_address", name="actors_delivery_mail"
            ),
            SparseIndex(fields=["sent_by"], present="sent_by", name="actors_delivery_sender"),
            SparseIndex(fields=["sender", "id"], present="sender", name="actors_delivery_from"),
            SparseIndex(fields=["digest_id"], present="digest_id", name="actors_delivery_digest"),
            SparseIndex(
                fields=["reply_type", "reply_id"], present="reply_id", name="actors_delivery_reply"
            ),
        )

    def __str__(self) -> str:
        return f"{self.channel} {self.delivery_id}"
