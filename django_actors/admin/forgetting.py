"""Purging an actor and erasing a recipient, with the counts that an operator confirms."""

from collections import Counter
from typing import NamedTuple

from django.contrib.admin.models import DELETION
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_actors.admin.actions import Action
from django_actors.db import Database, database
from django_actors.erasure.deliveries import Addressed, erase, erase_recipient
from django_actors.erasure.purge import purge_actor, reach
from django_actors.models import Delivery, Instance
from django_actors.registry.queues import PREFIX
from django_actors.registry.recipients import erasure_form


def _what_a_purge_takes(row: Instance) -> str:
    words = gettext(
        "Its own messages: {own:,}. Deliveries: {deliveries:,}, of which not yet ended: "
        "{unended:,}. Finished messages to other actors: {finished:,}. Reports to empty: "
        "{reports:,}. Unfinished messages to other actors, which run and are then "
        "erased: {unfinished:,}."
    )
    return words.format(**reach(database(), row.address)._asdict())


def _is_task(row: Delivery) -> bool:
    """A task's `recipient` is the path of its function, which all customers' tasks share."""
    return str(row.channel).startswith(PREFIX)


class _Counts(NamedTuple):
    """What an erasure would change, by channel."""

    deleted: Counter[str]
    unended: Counter[str]
    copies: Counter[str]


def _count(row: Delivery) -> _Counts:
    counts = _Counts(Counter(), Counter(), Counter())
    if not row.recipient or _is_task(row):
        return counts
    db = database()
    addressed = Addressed(db, row.recipient)
    for ids in addressed.deliveries():
        found = Delivery.objects.on(db).filter(pk__in=ids)
        for id_, channel, finished_at in found.values_list("pk", "channel", "finished_at"):
            if id_ in addressed.copies:
                counts.copies[channel] += 1
            else:
                counts.deleted[channel] += 1
                counts.unended[channel] += finished_at is None
    return counts


def _what_an_erasure_takes(row: Delivery) -> str:
    if _is_task(row):
        return gettext("A task has no recipient, so only this task is erased.")
    deleted, unended, copies = _count(row)
    words = gettext("Deliveries: {all:,} ({each}), of which not yet ended: {unended:,}.")
    if copies:
        words += " " + gettext("Mails to others that lose this address as a copy: {copies:,}.")
    return words.format(
        all=deleted.total(),
        each=", ".join(f"{name}: {count:,}" for name, count in sorted(deleted.items())),
        unended=unended.total(),
        copies=copies.total(),
    )


def _channels_reached(row: Delivery) -> list[Delivery]:
    counts = _count(row)
    return [Delivery(channel=name) for name in counts.deleted + counts.copies]


def _erasure_target(row: Delivery) -> object:
    return row if _is_task(row) or not row.recipient else erasure_form(row.channel, row.recipient)


def _erase(db: Database, row: Delivery) -> int:
    if _is_task(row):
        return erase(db, Delivery.objects.on(db).filter(pk=row.pk))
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
    warning=_what_a_purge_takes,
    log_flag=DELETION,
    in_steps=True,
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
    warning=_what_an_erasure_takes,
    log_flag=DELETION,
    in_steps=True,
    question=_("Erase each recipient or task below?"),
    target=_erasure_target,
    others=_channels_reached,
)
