"""Show the rows that are related to a message, a delivery or an actor, on that row's page.

Examples are the messages that a message sent, and the rest of a delivery's digest. A table shows
only a few rows, and only rows that the user may view.
"""

from collections.abc import Sequence
from uuid import UUID

from django.db.models import QuerySet
from django.utils.html import format_html
from django.utils.translation import gettext as _

from django_actors.admin import display
from django_actors.admin.access import Access
from django_actors.admin.display import Table
from django_actors.identifiers import Address
from django_actors.models import Delivery, Message
from django_actors.operating.status import holds_tasks

#: The most rows that a table of related rows shows.
MAX_RELATED = 20

#: The columns that lists and tables load. The JSON columns can hold megabytes, and are left out.
MESSAGE_COLUMNS = (
    *("request_id", "actor_type", "actor_id", "operation", "status", "attempts"),
    *("created_at", "finished_at", "position", "due_at", "reminder"),
)
DELIVERY_COLUMNS = (
    *("delivery_id", "channel", "recipient", "status", "attempts", "created_at", "finished_at"),
)


def first(messages: QuerySet[Message], *columns: str) -> list[Message]:
    """Load one more message than a table shows, which tells whether the table is cut short."""
    return list(messages.only(*MESSAGE_COLUMNS, *columns)[: MAX_RELATED + 1])


def message_table(access: Access, title: str, messages: Sequence[Message]) -> Table:
    headings = _("Request id"), _("Status"), _("Actor"), _("Operation"), _("Created")
    rows = [
        (
            access.link(row, uuid(row.request_id)),
            status(row),
            access.actor(row.address, display.MAX_IN_TABLE),
            row.operation,
            display.moment(row.created_at),
        )
        for row in access.visible(messages[:MAX_RELATED])
    ]
    return Table(title, headings, rows, is_cut_short=len(messages) > MAX_RELATED)


def delivery_table(access: Access, title: str, deliveries: QuerySet[Delivery]) -> Table:
    found = list(deliveries.only(*DELIVERY_COLUMNS)[: MAX_RELATED + 1])
    headings = _("Delivery id"), _("Status"), _("Channel"), _("Recipient"), _("Created")
    rows = [
        (
            access.link(row, uuid(row.delivery_id)),
            status(row),
            row.channel,
            recipient(row),
            display.moment(row.created_at),
        )
        for row in access.visible(sorted(found[:MAX_RELATED], key=lambda row: row.pk))
    ]
    return Table(title, headings, rows, is_cut_short=len(found) > MAX_RELATED)


def recipient(row: Delivery) -> object:
    """Return a recipient for a table's cell. A task's function is whole, since its end names it."""
    limit = display.MAX_PRINTED if holds_tasks(row.channel) else display.MAX_IN_TABLE
    return display.exact(row.recipient, limit)


def messages_sent_by(access: Access, title: str, sender: UUID) -> Table:
    """Return the table of the messages whose `sent_by` is this request id or delivery id."""
    found = first(Message.objects.filter(sent_by=sender))
    return message_table(access, title, sorted(found, key=lambda row: row.pk))


def sender(access: Access, sent_by: UUID | None) -> object:
    """Return a link to the row that a `sent_by` column names.

    That row is a message, or it is a delivery if the sent message is the report of that delivery's
    outcome.
    """
    if sent_by is None:
        return None
    row = (
        Message.objects.filter(request_id=sent_by).only(*MESSAGE_COLUMNS).first()
        or Delivery.objects.filter(delivery_id=sent_by).only(*DELIVERY_COLUMNS).first()
    )
    if row is None:
        note = _("no longer stored")
        return format_html('{} <span class="actors-note">{}</span>', uuid(sent_by), note)
    return access.link(row, display.name_of(row)) if access.may_view(row) else uuid(sent_by)


def reply_to(access: Access, row: Message | Delivery) -> list[tuple[object, object]]:
    """Return (label, value) pairs for the operation that will be told the row's outcome."""
    if row.reply_to is None:
        return []
    actor = access.actor(Address(row.reply_to.actor_type, row.reply_to.actor_id))
    bound = (row.reply_arguments or {}).get("bound")
    return [
        (_("Reply to"), format_html("{} · {}", actor, row.reply_to.operation)),
        (_("Bound arguments"), display.json_block(bound) if bound else None),
    ]


def carried(row: Message | Delivery) -> list[tuple[object, object]]:
    """Return (label, value) pairs for the sender's context that is stored with the row.

    `trace` is a W3C `traceparent` header, whose second part is the trace id.
    """
    return [
        (_("Carried"), display.json_block(row.carried) if row.carried else None),
        (_("Trace"), display.exact(row.trace and row.trace.split("-")[1])),
    ]


def status(row: Message | Delivery) -> object:
    """Return a row's status as a coloured badge."""
    return display.badge(row.status, row.get_status_display())


def name_above_id(name: object, id_: UUID) -> object:
    """Return a name with its UUID on a second line, to fit both in one column of a list."""
    return format_html("{} <br>{}", name, uuid(id_))


def uuid(value: UUID | None) -> object:
    return value and format_html('<span class="actors-uuid">{}</span>', value)
