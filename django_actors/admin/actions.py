"""Everything that an operator can change, and the words for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from django.contrib.admin.models import CHANGE, DELETION
from django.db.models import Model
from django.utils.translation import gettext_lazy as _

from django_actors.db import Database, database
from django_actors.deliveries import lifecycle as deliveries
from django_actors.erasure import destroy
from django_actors.mailbox import lifecycle as messages
from django_actors.models import Message
from django_actors.records import UNFINISHED, DeliveryStatus, MessageStatus

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise


@dataclass(frozen=True, slots=True)
class Action:
    #: What the hook is asked, and the codename of the permission.
    name: str
    label: StrOrPromise
    consequence: StrOrPromise
    done: StrOrPromise
    not_done: StrOrPromise
    #: Gives whether it changed the row or, if it can reach others, all the rows that it changed.
    perform: Callable[[Database, Any], int | Sequence[Model]]
    #: Only decides what is offered. The service decides again, under its lock.
    applies: Callable[[Any], bool] = lambda row: True
    warning: Callable[[Any], StrOrPromise | None] = lambda row: None
    log_flag: int = CHANGE
    #: For one that shares another's permission.
    own_verb: str = ""
    #: It makes its own transactions, so it may stop half done.
    in_steps: bool = False
    #: The title of its confirmation, if the rows' names would not do.
    question: StrOrPromise = ""
    #: Of the ticked rows that give the same, only one is acted on.
    target: Callable[[Any], object] = lambda row: row.pk
    #: What else it changes, which the hook must allow too.
    others: Callable[[Any], Sequence[Model]] = lambda row: ()

    @property
    def verb(self) -> str:
        return self.own_verb or self.name.partition("_")[0]

    @property
    def is_final(self) -> bool:
        return self.verb in ("cancel", "interrupt", "destroy", "purge", "erase")


RETRY_MESSAGE = Action(
    "retry_message",
    _("Retry"),
    _("A retried message joins the end of its actor's mailbox, and its attempts start over."),
    _("Retried"),
    _("Not dead, so not retried"),
    messages.retry_message,
    applies=lambda row: row.status == MessageStatus.DEAD and not row.erased_arguments,
    warning=lambda row: (
        _("It was a call: its caller was told that it failed.") if row.is_call else None
    ),
)


def _what_becomes_of_its_reminder(row: Message) -> StrOrPromise | None:
    if row.reminder is None:
        return None
    # A retried occurrence has no schedule: the series went on without it when it died.
    others = Message.objects.of(database(), row.address).filter(reminder=row.reminder)
    if row.schedule is None and others.exclude(pk=row.pk).exclude(status="dead").exists():
        return _("This occurrence was retried. Cancelling it does not end its reminder.")
    return _("This also ends its reminder.")


CANCEL_MESSAGE = Action(
    "cancel_message",
    _("Cancel"),
    _("A cancelled message will not run, and cannot be retried."),
    _("Cancelled"),
    _("Already finished, so not cancelled"),
    messages.cancel_message,
    applies=lambda row: row.status in UNFINISHED,
    warning=_what_becomes_of_its_reminder,
)

RETRY_DELIVERY = Action(
    "retry_delivery",
    _("Retry"),
    _(
        "A retried delivery is sent again under the same id, even if it has expired. "
        "The receiver may already have acted on an earlier attempt."
    ),
    _("Retried"),
    _("Not dead, so not retried"),
    lambda db, row: deliveries.retry_delivery(db, row.delivery_id),
    applies=lambda row: row.status == DeliveryStatus.DEAD,
    warning=lambda row: (
        _("The other dead deliveries of its digest are retried with it.") if row.digest_id else None
    ),
)

CANCEL_DELIVERY = Action(
    "cancel_delivery",
    _("Cancel"),
    _("A cancelled delivery is not sent. It ends suppressed, or dead if it has been attempted."),
    _("Cancelled"),
    _("Not pending, so not cancelled"),
    lambda db, row: deliveries.cancel_delivery(db, row.delivery_id),
    applies=lambda row: row.status == DeliveryStatus.PENDING,
)

INTERRUPT_DELIVERY = Action(
    "cancel_delivery",
    _("Interrupt"),
    _(
        "The running send is asked to stop, and is not tried again. It ends dead, unless its "
        "channel answers otherwise. The receiver may already have acted."
    ),
    _("Asked to stop"),
    _("Not in flight, so not interrupted"),
    lambda db, row: (
        row.status == DeliveryStatus.IN_FLIGHT
        and deliveries.cancel_delivery(db, row.delivery_id, interrupt=True)
    ),
    applies=lambda row: row.status == DeliveryStatus.IN_FLIGHT,
    own_verb="interrupt",
)

DESTROY_INSTANCE = Action(
    "destroy_instance",
    _("Destroy"),
    _(
        "This deletes the actor's state, messages, reminders and remembered keys for good. "
        "Deliveries that it has already made are still sent."
    ),
    _("Destroyed"),
    _("Nothing to destroy"),
    lambda db, row: destroy.destroy(db, row.address),
    log_flag=DELETION,
)

PAUSE_CHANNEL = Action(
    "pause_channel",
    _("Pause"),
    _("Workers skip a paused channel. Its deliveries wait, and sends under way finish."),
    _("Paused"),
    _("Already paused"),
    lambda db, row: deliveries.pause_channel(db, row.channel),
)

RESUME_CHANNEL = Action(
    "resume_channel",
    _("Resume"),
    _("Workers start sending the deliveries that have waited."),
    _("Resumed"),
    _("Not paused"),
    lambda db, row: deliveries.resume_channel(db, row.channel),
)
