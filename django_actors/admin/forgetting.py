"""Purging an actor and erasing a recipient, with the counts that an operator confirms."""

from django.contrib.admin.models import DELETION
from django.db.models import Count
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_actors.admin.actions import Action
from django_actors.db import database
from django_actors.models import Delivery, Instance
from django_actors.services.deliveries.erase import addressed_to, erase_recipient
from django_actors.services.purge import purge_actor, reach


def _what_a_purge_takes(row: Instance) -> str:
    words = gettext(
        "Its own messages: {own:,}. Deliveries: {deliveries:,}, of which not yet ended: "
        "{unended:,}. Finished messages to other actors: {finished:,}. Reports to empty: "
        "{reports:,}. Unfinished messages to other actors, which stay: {unfinished:,}."
    )
    return words.format(**reach(database(), row.address)._asdict())


def _by_channel(row: Delivery) -> list[tuple[str, int, int]]:
    """Each channel, with how many deliveries the recipient has there, and how many have ended."""
    if not row.recipient:
        return []
    channels = addressed_to(database(), row.recipient).values_list("channel").order_by("channel")
    return list(channels.annotate(all=Count("pk"), ended=Count("finished_at")))


def _what_an_erasure_takes(row: Delivery) -> str:
    found, words = (
        _by_channel(row),
        gettext("Deliveries: {all:,} ({each}), of which not yet ended: {unended:,}."),
    )
    return words.format(
        all=sum(count for _name, count, _ended in found),
        each=", ".join(f"{name}: {count:,}" for name, count, _ended in found),
        unended=sum(count - ended for _name, count, ended in found),
    )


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
        "This deletes every delivery with exactly the same recipient for good, on all channels, "
        "and empties the reports on them. What has not been sent never will be."
    ),
    _("Erased, with its recipient's other deliveries"),
    _("No recipient, so not erased"),
    lambda db, row: erase_recipient(db, row.recipient) if row.recipient else 0,
    applies=lambda row: bool(row.recipient),
    warning=_what_an_erasure_takes,
    log_flag=DELETION,
    in_steps=True,
    question=_("Erase all deliveries to each recipient below?"),
    target=lambda row: row.recipient or row,
    others=lambda row: [Delivery(channel=name) for name, _all, _ended in _by_channel(row)],
)
