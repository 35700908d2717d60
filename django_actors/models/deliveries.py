"""The tables of the deliveries engine, which is the outbox. `django_actors.deliveries` writes them.

A channel is a named function that sends deliveries. A worker claims a delivery, which reserves the
row for a limited time, calls the channel, and then acks: it stores the channel's answer. A digest
is several deliveries that are sent as one. A report is a message that tells an actor how a delivery
ended. An erasure (`outbox.erase`) deletes all deliveries to one recipient.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, ClassVar, Self

from django.db import models
from django.db.models.query_utils import DeferredAttribute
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
from django_actors.models.base import PrimaryManager, Reporting
from django_actors.records import ClaimedDelivery, DeliveryStatus
from django_actors.templating import alters_data
from django_actors.timing import clock

#: A `Delivery.mail_address` that tells an erasure to search the row's recipient and payload. An
#: email with several addresses has this value. So does every row that a release before 0.3
#: inserted, because the value is the column's default.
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
        """Claim deliveries that are due or whose claim has expired, in the order a worker would.

        No two callers get the same row. The claim obeys the limits that this process has declared
        for each channel, and uses up their rates. `now` is for tests, and replaces every clock.
        """
        # Imported here, because the deliveries engine imports these models.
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
        """Like `claim`, for whole digests. `limit` counts digests, and the list is flat."""
        from django_actors.deliveries.manual_claim import claim_manually

        return claim_manually(database(self._db), node_id, limit, ttl, channels, now, digests=True)


class Delivery(Reporting):
    """Something slow or external to do, such as an email or a task, and later its outcome.

    A delivery is sent outside any transaction, at least once.
    """

    # The id by which a project refers to the delivery. Receivers deduplicate on it.
    delivery_id = models.UUIDField(_("delivery id"), unique=True)
    channel = ExactCharField(_("channel"), max_length=MAX_NAME_LENGTH)
    recipient = ExactCharField(_("recipient"), max_length=MAX_ID_LENGTH, blank=True)
    # For an email, the recipient's normalised address, by which an erasure finds the row, or
    # `UNINDEXED`. NULL on other channels.
    mail_address = ExactCharField(
        _("mail address"), max_length=MAX_ID_LENGTH, null=True, db_default=models.Value(UNINDEXED)
    )
    payload = ExactJSONField(_("payload"))
    # Which fields were explicitly set in the pydantic models of a typed payload. See
    # `codec.fields_set`.
    fields_set = ExactJSONField(_("fields set"), null=True)
    # Unique for each channel and recipient. Enqueuing the key again returns this delivery.
    idempotency_key = ExactCharField(_("idempotency key"), max_length=MAX_ID_LENGTH, null=True)
    created_at = UTCDateTimeField(_("created at"))
    # After this time, the delivery is ended instead of being sent.
    expires_at = UTCDateTimeField(_("expires at"), null=True)

    # Deliveries with the same channel, recipient and digest key are sent as one digest.
    digest_key = ExactCharField(_("digest key"), max_length=MAX_ID_LENGTH, null=True)
    # Whether `digest_key` is set. As a boolean, it can split a channel's index into two queues.
    digested = models.BooleanField(_("in a digest"), default=False)
    # Set by a digest's first claim. From then on, no other delivery joins that digest.
    digest_id = models.UUIDField(_("digest id"), null=True)

    # A higher priority is claimed first. This column, `fairness_key`, `track` and `unsent_claims`
    # have database defaults. They allow NULL only because SQLite would otherwise have copied the
    # table to add them.
    priority: int = models.SmallIntegerField(  # type: ignore[assignment]
        _("priority"), null=True, db_default=models.Value(0)
    )
    # Within one priority, claims serve the fairness keys round robin. Empty for no key.
    fairness_key = ExactCharField(
        _("fairness key"), max_length=MAX_ID_LENGTH, null=True, db_default=models.Value("")
    )
    # Deliveries with the same channel and order key are sent one at a time, in order.
    order_key = ExactCharField(_("order key"), max_length=MAX_ID_LENGTH, null=True)
    # The queue position of a pending delivery, as one number that an index can sort. For a delivery
    # that is ready, the number encodes the priority and a hash of the fairness key, and is 0 with
    # neither. Numbers from `1 << 60` up mean delayed (it has a fairness key and may not be due),
    # blocked (behind an earlier delivery with its order key) or new (it has an order key, and no
    # claim has yet checked whether it is first). `deliveries.store` defines the numbers.
    track = models.BigIntegerField(_("track"), null=True, db_default=models.Value(0))
    # The number of the delivery's order group, which is the unfinished deliveries with its channel
    # and order key. The number is an odd hash of those two. The group's head, which alone may be
    # sent, has that number minus 1. NULL without an order key, and once the delivery has finished.
    convoy = models.BigIntegerField(_("convoy"), null=True)

    status = models.CharField(_("status"), max_length=16, choices=DeliveryStatus)
    # When the delivery is due. Kept while it is in flight, and NULL once it has finished.
    next_attempt_at = UTCDateTimeField(_("next attempt at"), null=True)
    # How many attempts have been acked. A snooze and a lost claim do not count.
    attempts = models.IntegerField(_("attempts"), default=0, db_default=0)

    # The current claim: the worker or node that holds it, since when, and until when. After
    # `claim_expires_at`, another worker may take the delivery over. All NULL unless it is in
    # flight.
    claimed_by = ExactCharField(_("claimed by"), max_length=MAX_ID_LENGTH, null=True)
    claimed_at = UTCDateTimeField(_("claimed at"), null=True)
    claim_expires_at = UTCDateTimeField(_("claim expires at"), null=True)
    # How many claims there have ever been. An ack must match this count, because two claims can
    # have the same `claimed_by` and `claimed_at`. So not even a retry resets it.
    claim_count = models.BigIntegerField(_("claims"), default=0, db_default=0)
    # How many claims in a row expired with no ack. Too many make the delivery dead.
    lost_claims = models.SmallIntegerField(_("claims lost in a row"), default=0, db_default=0)
    # How many claims were given back before the channel was called. If that is all of them, a
    # cancelled or expired delivery is known not to have been sent. NULL only in successful or
    # suppressed deliveries from before release 0.3, where nothing reads it.
    unsent_claims: int = models.BigIntegerField(  # type: ignore[assignment]
        _("claims given back"), null=True, db_default=models.Value(0)
    )
    # When `cancel(interrupt=True)` asked the running send to stop.
    interrupted_at = UTCDateTimeField(_("interrupted at"), null=True)
    # When a send of this delivery was last found running past its `timeout`. It is never cleared,
    # so the present send is *overrunning* only if this time is not before `claimed_at`.
    timed_out_at = UTCDateTimeField(_("timed out at"), null=True)
    # The `claimed_by` and `claimed_at` of the last claim that the channel answered.
    attempted_by = ExactCharField(_("last attempted by"), max_length=MAX_ID_LENGTH, null=True)
    attempted_at = UTCDateTimeField(_("last attempted at"), null=True)

    # What a send last gave to `save_progress`, as plain JSON. Later attempts receive it.
    progress = ExactJSONField(_("progress"), null=True)
    # The last ten failed attempts, oldest first. The API reference lists the keys of each.
    failures = ExactJSONField(_("failures"), null=True)
    # What the channel returned for a successful delivery.
    result = ExactJSONField(_("result"), null=True)
    # Like `fields_set`, for the result.
    result_fields_set = ExactJSONField(_("fields set in the result"), null=True)
    # Why the latest attempt failed or could not start, or why the delivery is dead or suppressed.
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
            # A channel's unfinished deliveries, in the order in which they are due.
            SparseIndex(
                fields=["status", "channel", "digested", "next_attempt_at", "id"],
                present="next_attempt_at",
                name="actors_delivery_queue",
            ),
            # A channel's pending deliveries, by queue position.
            PendingIndex(
                fields=["status", "channel", "digested", "track", "next_attempt_at", "id"],
                name="actors_delivery_track",
            ),
            # An order group's head, followed by its other deliveries in order.
            SparseIndex(fields=["convoy", "id"], present="convoy", name="actors_delivery_convoy"),
            # For pruning, and for operators' lists of finished deliveries.
            SparseIndex(
                fields=["status", "finished_at"], present="finished_at", name="actors_delivery_end"
            ),
            # The dead deliveries of each channel and recipient.
            DeadIndex(fields=["status", "channel", "recipient", "id"], name="actors_delivery_dead"),
            # For operators who search by order key, which includes finished deliveries.
            SparseIndex(
                fields=["order_key", "id"], present="order_key", name="actors_delivery_order"
            ),
            # For gathering the deliveries of a new digest.
            SparseIndex(
                fields=["digest_key", "channel", "recipient", "status", "next_attempt_at"],
                present="digest_key",
                name="actors_delivery_group",
            ),
            # The next four find what a turn sent, or what an erasure or a purge must reach.
            models.Index(fields=["recipient", "id"], name="actors_delivery_recipient"),
            SparseIndex(
                fields=["mail_address", "id"], present="mail_address", name="actors_delivery_mail"
            ),
            SparseIndex(fields=["sent_by"], present="sent_by", name="actors_delivery_sender"),
            SparseIndex(fields=["sender", "id"], present="sender", name="actors_delivery_from"),
            # The deliveries of a digest that has been claimed before.
            SparseIndex(fields=["digest_id"], present="digest_id", name="actors_delivery_digest"),
            # The deliveries that owe a report to one actor.
            SparseIndex(
                fields=["reply_type", "reply_id"], present="reply_id", name="actors_delivery_reply"
            ),
        )

    def __str__(self) -> str:
        return f"{self.channel} {self.delivery_id}"


class _IdOnDemand(DeferredAttribute):
    """Reads the `id` of a delivery that was returned before its row was inserted.

    A worker inserts the deliveries that turns enqueue together, just before the commit. This query
    makes it insert them at once (see `db/turn_scope.py`). Django's own deferred fields are read by
    `id`, so they cannot serve for the `id` itself.
    """

    def __get__(self, instance: Any, cls: Any = None) -> Any:
        if instance is None:
            return self
        rows = Delivery.objects.using(instance._state.db).filter(delivery_id=instance.delivery_id)
        instance.id = rows.values_list("id", flat=True).first()
        return instance.id


Delivery.id = _IdOnDemand(Delivery._meta.pk)  # type: ignore[assignment]


class PausedChannel(models.Model):
    """A channel that an operator has paused. While the row exists, no delivery on it is claimed."""

    channel = ExactCharField(_("channel"), max_length=MAX_NAME_LENGTH, unique=True)
    paused_at = UTCDateTimeField(_("paused at"))

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        # Not "paused channel": the admin's log shows this name for a resume as well.
        verbose_name = _("channel")
        verbose_name_plural = _("channels")
        base_manager_name = "objects"
        default_permissions = ()
        permissions = (
            ("pause_channel", "Can pause channel"),
            ("resume_channel", "Can resume channel"),
        )

    def __str__(self) -> str:
        return str(self.channel)


class Gate(models.Model):
    """A rate-limit row: how much of its rate a channel, or one of its fairness keys, has used.

    The row for the whole channel is also a lock. A claim takes that lock if claims on the channel
    must run one at a time: to keep a rate or a cap, or to sort deliveries that have an order key.
    """

    # The value of `share` in the row for the channel as a whole.
    WHOLE_CHANNEL = -1

    channel = ExactCharField(_("channel"), max_length=MAX_NAME_LENGTH)
    # Whose rate the row is for: a hash of a fairness key, or `WHOLE_CHANNEL`.
    share = models.BigIntegerField(_("share"))
    # When the latest send was due to start under the rate, in nanoseconds since 1970, or 0 if none
    # has started. The number of sends that may start now is worked out from this time.
    last_start = models.BigIntegerField(_("last start"))

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("gate")
        verbose_name_plural = _("gates")
        base_manager_name = "objects"
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(fields=["channel", "share"], name="actors_gate_key"),
        )

    def __str__(self) -> str:
        return str(self.channel)


class Vacancy(models.Model):
    """A pending promotion: a note that an order group may have been left without a head.

    An order group is the unfinished deliveries of one channel and order key. Only its head may be
    sent, and the transaction that ends the head normally promotes the next delivery. If that
    delivery is locked, the transaction stores this note instead of waiting. A later claim on the
    channel then promotes the delivery, and deletes the note.
    """

    channel = ExactCharField(_("channel"), max_length=MAX_NAME_LENGTH)
    # The order group's number, as in `Delivery.convoy`.
    convoy = models.BigIntegerField(_("convoy"))

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("vacancy")
        verbose_name_plural = _("vacancies")
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.channel)
