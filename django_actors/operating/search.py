"""Find the messages, deliveries or instances for a list in the admin, at a bounded cost.

Each `find_*` function takes the list's `Criteria` and returns the ids of the matching rows. It
picks the indexes that suit the criteria, and reads a limited number of rows from each, in the
index's order. The rows are then tested against the criteria that the index does not cover. If those
criteria were in the WHERE clause, the database might read the whole table to find nothing. So a
search can miss rows, and its result says when that may have happened.

A *status filter* is a named set of rows, such as "dead" or "backlog". The stores define each filter
as a list of index ranges, which `operating.status` also uses for its counts.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet, Value

from django_actors.db import Database, ranges
from django_actors.db.ranges import FilteredRange
from django_actors.deliveries.store import monitoring as delivery_store
from django_actors.deliveries.store.queues import Due
from django_actors.mailbox.store import monitoring as message_store
from django_actors.models import Delivery, Instance, Message
from django_actors.operating import status
from django_actors.operating.criteria import Criteria
from django_actors.records import DeliveryStatus
from django_actors.registry import actor_types
from django_actors.timing import clock

#: The most rows that a list shows, over all of its pages.
MAX_LISTED = 1_000
#: The most rows that one statement reads when the rows must still be tested.
MAX_EXAMINED = 10_000
#: The most actor types that are looked up in a table.
MAX_TYPES = 200

#: Column names, and the value that a row must have in each. None allows any value.
_Required = Mapping[str, str | None]


@dataclass(frozen=True, slots=True)
class Found:
    """The result of a search: primary keys, in the order in which to list the rows."""

    ids: list[int]
    #: False if the search stopped at a limit, so that more rows may match.
    complete: bool


def known_types(db: Database, model: type[Message | Instance]) -> list[str]:
    """Return the actor types that this process defines, and those with rows in the model's table.

    Each stored type costs one step through an index. SELECT DISTINCT would read every row.
    """
    names = model.objects.on(db).order_by("actor_type").values_list("actor_type", flat=True)
    stored, last = set[str](), ""
    while len(stored) < MAX_TYPES and (last := names.filter(actor_type__gt=last).first() or ""):
        stored.add(last)
    return sorted(stored | actor_types.keys())


def find_messages(db: Database, criteria: Criteria, all_types: Sequence[str]) -> Found:
    """Return the matching messages. The text is a request id, an idempotency key or an actor id.

    `all_types` are the actor types to search if the criteria name no type.
    """
    rows, actor_type = Message.objects.on(db), criteria.type_or_channel
    types = [actor_type] if actor_type else all_types
    actor_id = criteria.exact.get("actor_id")
    required = {**criteria.exact, "actor_type": actor_type}
    status_filter = None
    if criteria.status or criteria.finished:
        status_filter = message_store.status_filter(
            db, criteria.status, clock.now(db), actor_type, all_types, criteria.finished
        )

    def sent_to(*actor_ids: str) -> list[QuerySet[Message]]:
        return [
            message_store.latest_messages(db, types, each, in_mailbox=in_mailbox)
            for each in actor_ids
            for in_mailbox in (True, False)
        ]

    if criteria.text:
        with_key = rows.filter(idempotency_key__in=criteria.spellings)
        if actor_id:
            with_key = with_key.filter(actor_type__in=types, actor_id=actor_id)
        sources = [with_key, *sent_to(*criteria.spellings)]
        if criteria.uuid:
            sources.insert(0, rows.filter(request_id=criteria.uuid))
        return _newest_first(_read_querysets(sources, required, status_filter))
    if actor_id:
        return _newest_first(_read_querysets(sent_to(actor_id), required, status_filter))

    if status_filter is None:
        found = _read_querysets([rows.order_by("-id")], required)
    else:
        found = _read_ranges(db, status_filter, criteria.exact)
    read_all_types = criteria.status in (None, "completed", "rejected", "cancelled")
    has_room = not found.complete and len(found.ids) < MAX_LISTED
    if actor_type and read_all_types and has_room and not criteria.finished:
        # Busier types may have filled the rows that were read. A quiet type has few messages, so
        # the index by actor finds all of them.
        of_type = rows.filter(actor_type=actor_type).order_by("-actor_id", "-position", "-id")
        more = _read_querysets([of_type], criteria.exact, status_filter)
        return _newest_first(Found([*found.ids, *more.ids], more.complete))
    return found


def find_deliveries(db: Database, criteria: Criteria, all_channels: Sequence[str]) -> Found:
    """Return the matching deliveries. The text may be a recipient, or any of their ids and keys.

    `all_channels` are the channels to search if the criteria name no channel.
    """
    rows, status_filter = Delivery.objects.on(db), _delivery_filter(db, criteria, all_channels)
    # A search by order key reads that key's index only if it asks for a plain stored status, or for
    # none. A filter that the overview links to, such as "held", is read from the same ranges as its
    # count, so that the two agree.
    is_stored_status = criteria.status in (None, *DeliveryStatus.values) and not criteria.finished
    if criteria.text:
        recipient = criteria.text.strip()
        sources = [
            rows.filter(idempotency_key__in=criteria.spellings),
            rows.filter(digest_key__in=criteria.spellings),
            *(rows.filter(recipient=text).order_by("-id") for text in criteria.spellings),
            *(rows.filter(order_key=text).order_by("-id") for text in criteria.spellings),
        ]
        if criteria.uuid:
            columns = "delivery_id", "sent_by", "digest_id"
            sources += [rows.filter(**{column: criteria.uuid}) for column in columns]
    elif recipient := criteria.exact.get("recipient", ""):
        sources = [rows.filter(recipient=recipient).order_by("-id")]
    elif is_stored_status and (order_key := criteria.exact.get("order_key")):
        sources = [rows.filter(order_key=order_key).order_by("-id")]
    elif status_filter is not None:
        return _deliveries_in_filter(db, criteria, status_filter, criteria.exact)
    else:
        return _read_querysets([rows.order_by("-id")], {"channel": criteria.type_or_channel})

    required = {**criteria.exact, "channel": criteria.type_or_channel}
    found = _newest_first(_read_querysets(sources, required, status_filter))
    has_one_recipient = recipient and criteria.exact.get("recipient", recipient) == recipient
    if criteria.status and status_filter and has_one_recipient and not found.complete:
        # A busy recipient, such as a task's function, may have a few dead deliveries that are older
        # than all the rows that were read. The status filter's own index finds them.
        required = {**criteria.exact, "recipient": recipient}
        more = _deliveries_in_filter(db, criteria, status_filter, required)
        return _newest_first(Found([*found.ids, *more.ids], more.complete and not criteria.text))
    return found


def _delivery_filter(
    db: Database, criteria: Criteria, all_channels: Sequence[str]
) -> list[FilteredRange] | None:
    """Return the status filter that the criteria ask for, or None if they ask for none."""
    if not (criteria.status or criteria.finished):
        return None
    channel, due = criteria.type_or_channel, Due(db, clock.now(db), db.now())
    status_filter = delivery_store.status_filter(
        criteria.status, due, channel, all_channels, criteria.finished
    )
    if criteria.status != "held":
        return status_filter
    # The first delivery with an order key can be stored as blocked, until a claim unblocks it. It
    # waits for no other delivery, so the overview does not count it, and the list leaves it out.
    reasons = status.held_in_order(db, [channel] if channel else all_channels, status.COUNT_CAP)
    heads = [head.delivery_id for reason in reasons for head in reason.heads]
    ids = list(Delivery.objects.on(db).filter(delivery_id__in=heads).values_list("pk", flat=True))
    return [rows.excluding(ids) for rows in status_filter]


def _deliveries_in_filter(
    db: Database, criteria: Criteria, status_filter: Sequence[FilteredRange], required: _Required
) -> Found:
    """Return the deliveries of a status filter that have the required values."""
    found, channel = _read_ranges(db, status_filter, required), criteria.type_or_channel
    if criteria.status == "dead" and channel and not criteria.finished and not found.complete:
        # Other channels' dead deliveries may have filled the rows that were read. A second index
        # has this channel's alone, but not in the order of time.
        on_channel = delivery_store.dead_on_channel(db, channel, required.get("recipient"))
        more = _read_ranges(db, [FilteredRange(on_channel)], {**required, "recipient": None})
        return Found(list(dict.fromkeys([*found.ids, *more.ids])), more.complete)
    return found


def find_instances(db: Database, criteria: Criteria, all_types: Sequence[str]) -> Found:
    """Return the matching instances. The text is an actor id.

    `all_types` are the actor types to search if the criteria name no type.
    """
    rows, actor_type = Instance.objects.on(db), criteria.type_or_channel
    if criteria.text:
        types = [actor_type] if actor_type else all_types
        rows = rows.filter(actor_type__in=types, actor_id__in=criteria.spellings)
        return _read_querysets([rows.order_by("actor_type", "actor_id")], {})
    if actor_type:
        return _read_querysets([rows.filter(actor_type=actor_type).order_by("actor_id")], {})
    return _read_querysets([rows.order_by("-id")], {})


def _read_ranges(
    db: Database, status_filter: Iterable[FilteredRange], required: _Required
) -> Found:
    """Read the start of each range of a status filter, and keep rows with the required values."""
    wanted = {column: value for column, value in required.items() if value}
    ids, complete = list[int](), True
    for each in status_filter:
        if len(ids) > MAX_LISTED:
            return Found(ids, complete=False)
        limit = MAX_EXAMINED if wanted or each.condition else MAX_LISTED
        rows = each.read(db, ["id", *wanted], limit + 1)
        complete &= len(rows) <= limit
        ids += _matching_ids(rows[:limit], list(wanted.values()))
    # A row whose status changed between two statements may have been read by both.
    return Found(list(dict.fromkeys(ids)), complete)


def _read_querysets(
    sources: Iterable[QuerySet[Any]],
    required: _Required,
    status_filter: Sequence[FilteredRange] | None = None,
) -> Found:
    """Read the start of each queryset, and keep rows that have the values and are in the filter."""
    wanted = {column: value for column, value in required.items() if value}
    in_filter = Value(1) if status_filter is None else ranges.is_in_any(status_filter)
    limit = MAX_EXAMINED if wanted or status_filter else MAX_LISTED
    ids, complete = list[int](), True
    for source in sources:
        rows = list(source.values_list("id", *wanted, in_filter)[: limit + 1])
        complete &= len(rows) <= limit
        ids += _matching_ids(rows[:limit], list(wanted.values()))
    return Found(ids, complete)


def _matching_ids(rows: Iterable[Sequence[Any]], wanted: list[str]) -> list[int]:
    """Return the ids of the matching rows. A row is (id, *values, whether it is in the filter)."""
    return [id_ for id_, *stored, is_in_filter in rows if is_in_filter and stored == wanted]


def _newest_first(found: Found) -> Found:
    return Found(sorted(set(found.ids), reverse=True), found.complete)
