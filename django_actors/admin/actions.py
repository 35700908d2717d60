"""The changes that an operator can make in the admin, each with its texts and its permission.

An `Action` only describes a change. `admin.confirmation` checks the permission, asks the operator
to confirm, calls the action's `perform` and writes the log.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from django.contrib.admin.models import CHANGE, DELETION
from django.db.models import Model
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_actors.db import Database, database
from django_actors.deliveries import lifecycle as deliveries
from django_actors.erasure import destroy
from django_actors.erasure.deliveries import RecipientSearch, erase_deliveries, erase_recipient
from django_actors.erasure.purge import count_purge, purge_actor
from django_actors.mailbox import lifecycle as messages
from django_actors.models import Delivery, Instance, Message
from django_actors.records import UNFINISHED, DeliveryStatus, MessageStatus
from django_actors.registry.channels import TASK_CHANNEL_PREFIX
from django_actors.registry.recipients import erasure_form

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise


@dataclass(frozen=True, slots=True)
class Action:
    """One kind of change, such as retrying a message. Each function takes the selected row."""

    #: The action that the administration hook is asked about, and the permission's codename.
    name: str
    #: The text of the button.
    label: StrOrPromise
    #: The explanation on the confirmation page.
    consequence: StrOrPromise
    #: The start of the message about the rows that were changed, and the text of the log entry.
    done: StrOrPromise
    #: The start of the message about the rows for which there was nothing to do.
    not_done: StrOrPromise
    #: Makes the change. It returns whether the row was changed, or a list of all changed rows.
    perform: Callable[[Database, Any], int | Sequence[Model]]
    #: Whether to offer the action for a row. `perform` checks again, once it has locked the row.
    applies: Callable[[Any], bool] = lambda row: True
    #: A note to show beside a row on the confirmation page.
    warning: Callable[[Any], StrOrPromise | None] = lambda row: None
    #: The `action_flag` of the log entry.
    log_flag: int = CHANGE
    #: The `verb` of an action that has the same `name` as another action.
    verb_override: str = ""
    #: Whether `perform` commits transactions of its own, and so may stop when half done.
    commits_in_steps: bool = False
    #: The title of the confirmation page. By default, the title names the action and the rows.
    question: StrOrPromise = ""
    #: What the action is really about. Of selected rows with an equal target, one row is acted on.
    target: Callable[[Any], object] = lambda row: row.pk
    #: Unsaved rows that stand for whatever else is changed. The user must be allowed those too.
    also_affects: Callable[[Any], Sequence[Model]] = lambda row: ()

    @property
    def verb(self) -> str:
        """The action's name in URLs and forms, such as "retry"."""
        return self.verb_override or self.name.partition("_")[0]

    @property
    def is_final(self) -> bool:
        """Whether the action cannot be undone, which its button's colour shows."""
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


def _reminder_warning(row: Message) -> StrOrPromise | None:
    """Return what cancelling a message does to its reminder, if it belongs to a reminder."""
    if row.reminder is None:
        return None
    # When an occurrence of a repeating reminder dies, the schedule passes to the next occurrence.
    # So a retried occurrence has no schedule, and cancelling it leaves the reminder running.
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
    warning=_reminder_warning,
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
        "The running send is asked to stop, and is not tried again. If it runs in a child process, "
        "as a task does by default, that process is killed 5 seconds later. The send ends dead, "
        "unless it answers otherwise. The receiver may already have acted."
    ),
    _("Asked to stop"),
    _("Not in flight, so not interrupted"),
    lambda db, row: (
        row.status == DeliveryStatus.IN_FLIGHT
        and deliveries.cancel_delivery(db, row.delivery_id, interrupt=True)
    ),
    applies=lambda row: row.status == DeliveryStatus.IN_FLIGHT,
    verb_override="interrupt",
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


def _purge_warning(row: Instance) -> str:
    """Return a sentence with the numbers of rows that purging the actor would change."""
    words = gettext(
        "Its own messages: {own:,}. Deliveries: {deliveries:,}, of which not yet ended: "
        "{unended:,}. Finished messages to other actors: {finished:,}. Reports to empty: "
        "{reports:,}. Unfinished messages to other actors, which run and are then "
        "erased: {unfinished:,}."
    )
    return words.format(**count_purge(database(), row.address)._asdict())


def _is_task(row: Delivery) -> bool:
    """Return whether a delivery is a task, in which case only that one row is erased.

    A task's `recipient` is the path of its function, which the tasks of all customers share.
    """
    return str(row.channel).startswith(TASK_CHANNEL_PREFIX)


class _ErasureCounts(NamedTuple):
    """The numbers of deliveries that erasing a recipient would change, by channel."""

    deleted: Counter[str]
    #: The deleted deliveries that have not finished.
    unended: Counter[str]
    #: Emails to other people, from whose cc or bcc the address would be removed.
    copies: Counter[str]


def _erasure_counts(row: Delivery) -> _ErasureCounts:
    counts = _ErasureCounts(Counter(), Counter(), Counter())
    if not row.recipient or _is_task(row):
        return counts
    db = database()
    addressed = RecipientSearch(db, row.recipient)
    for ids in addressed.deliveries():
        found = Delivery.objects.on(db).filter(pk__in=ids)
        for id_, channel, finished_at in found.values_list("pk", "channel", "finished_at"):
            if id_ in addressed.copies:
                counts.copies[channel] += 1
            else:
                counts.deleted[channel] += 1
                if finished_at is None:
                    counts.unended[channel] += 1
    return counts


def _erasure_warning(row: Delivery) -> str:
    """Return a sentence with the numbers of rows that erasing the recipient would change."""
    if _is_task(row):
        return gettext("A task has no recipient, so only this task is erased.")
    deleted, unended, copies = _erasure_counts(row)
    words = gettext("Deliveries: {all:,} ({each}), of which not yet ended: {unended:,}.")
    if copies:
        words += " " + gettext("Mails to others that lose this address as a copy: {copies:,}.")
    return words.format(
        all=deleted.total(),
        each=", ".join(f"{name}: {count:,}" for name, count in sorted(deleted.items())),
        unended=unended.total(),
        copies=copies.total(),
    )


def _channels_erased_on(row: Delivery) -> list[Delivery]:
    """Return an unsaved delivery for each channel that an erasure would change."""
    counts = _erasure_counts(row)
    return [Delivery(channel=name) for name in counts.deleted + counts.copies]


def _erasure_target(row: Delivery) -> object:
    """Return the normalised recipient, so that each recipient in a selection is erased once."""
    return row if _is_task(row) or not row.recipient else erasure_form(row.channel, row.recipient)


def _erase(db: Database, row: Delivery) -> int:
    """Erase the delivery's recipient, or only this task. Return how many rows were changed."""
    if _is_task(row):
        return erase_deliveries(db, Delivery.objects.on(db).filter(pk=row.pk))
    return erase_recipient(db, row.recipient) if row.recipient else 0


PURGE_INSTANCE = Action(
    "purge_instance",
    _("Purge"),
    _(
        "This destroys the actor for good. It also deletes the deliveries and the finished "
        "messages that it sent, and empties the reports that repeat its data. What has not been "
        "sent never will be."
    ),
    _("Purged"),
    _("Nothing to purge"),
    lambda db, row: purge_actor(db, row.address),
    warning=_purge_warning,
    log_flag=DELETION,
    commits_in_steps=True,
)
ERASE_DELIVERY = Action(
    "erase_delivery",
    _("Erase recipient"),
    _(
        "This deletes every delivery to the same recipient for good, on all channels, and empties "
        "the reports on them. What has not been sent never will be. Of tasks, it deletes only "
        "those that are listed."
    ),
    _("Erased"),
    _("No recipient, so not erased"),
    _erase,
    applies=lambda row: bool(row.recipient),
    warning=_erasure_warning,
    log_flag=DELETION,
    commits_in_steps=True,
    question=_("Erase each recipient or task below?"),
    target=_erasure_target,
    also_affects=_channels_erased_on,
)
