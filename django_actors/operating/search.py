"""Which rows match a search, at a cost that does not grow with the table.

Each statement reads a bounded stretch of one index, in that index's order. Conditions that the
index does not hold are tested here: given them, a planner may read the whole table to find
nothing. No ORDER BY names a column that the WHERE fixes, which would make MariaDB sort.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet

from django_actors.db import Database
from django_actors.db.inspection import inspector
from django_actors.models import Delivery, Instance, Message
from django_actors.operating.criteria import Criteria
from django_actors.operating.index_ranges import stretches
from django_actors.operating.status import stages
from django_actors.operating.status.stages import Stretch
from django_actors.records import UNFINISHED, DeliveryStatus, MessageStatus
from django_actors.registry import actor_types

MAX_LISTED = 1_000
MAX_EXAMINED = 10_000
MAX_TYPES = 200


#: Columns, and what each must hold. None stands for anything.
_Tests = Mapping[str, str | None]


@dataclass(frozen=True, slots=True)
class Found:
    ids: list[int]
    #: False if more rows may match.
    complete: bool


def known_types(db: Database, model: type[Message | Instance]) -> list[str]:
    """Those with code and those with rows: one step through the index for each of the latter."""
    names = model.objects.on(db).order_by("actor_type").values_list("actor_type", flat=True)
    stored, last = set[str](), ""
    while len(stored) < MAX_TYPES and (last := names.filter(actor_type__gt=last).first() or ""):
        stored.add(last)
    return sorted(stored | actor_types.keys())


def latest(
    db: Database, types: Sequence[str], actor_id: str, *, in_mailbox: bool
) -> QuerySet[Message]:
    """One half of the messages to an id, apart because databases disagree on where NULL sorts."""
    rows = Message.objects.on(db).filter(
        actor_type__in=types, actor_id=actor_id, position__isnull=not in_mailbox
    )
    order = ["-actor_type"] if len(types) > 1 else []
    if in_mailbox or not inspector(db).is_null_fixes_a_column:
        order.append("-position")
    return rows.order_by(*order, "-id")


def find_messages(db: Database, criteria: Criteria, types: Sequence[str]) -> Found:
    rows, group = Message.objects.on(db), criteria.group
    stage, tests = stretches(db, Message, criteria, types), {**criteria.exact, "actor_type": group}
    actor_id, types = criteria.exact.get("actor_id"), [group] if group else types

    def to(*ids: str) -> list[QuerySet[Message]]:
        return [latest(db, types, id_, in_mailbox=half) for id_ in ids for half in (True, False)]

    if criteria.text:
        keyed = rows.filter(idempotency_key__in=criteria.spellings)
        sources = [keyed.filter(actor_type__in=types, actor_id=actor_id) if actor_id else keyed]
        sources += to(*criteria.spellings)
        if criteria.uuid:
            sources.insert(0, rows.filter(request_id=criteria.uuid))
        return _named(db, sources, tests, criteria.status, stage)
    if actor_id:
        return _named(db, to(actor_id), tests, criteria.status, stage)
    if stage is not None:
        return _staged(db, stage, tests)
    return _messages_by_status(db, criteria)


def _messages_by_status(db: Database, criteria: Criteria) -> Found:
    rows, status, group = Message.objects.on(db), criteria.status, criteria.group
    if status in UNFINISHED:
        queue = rows.filter(status=status, queued_at__isnull=False)
        return _read([_within(queue, "actor_type", group, "queued_at")], criteria.exact)
    if status == MessageStatus.DEAD and group:
        dead = rows.filter(status=status, actor_type=group)
        return _read([dead.order_by("-finished_at", "-id")], criteria.exact)
    newest = (
        rows.filter(status=status).order_by("-finished_at", "-id")
        if status
        else rows.order_by("-id")
    )
    found = _read([newest], {**criteria.exact, "actor_type": group})
    if group and not found.complete and len(found.ids) < MAX_LISTED:
        # A quiet type is buried under the others, but its own stretch of an index is short.
        stretch = _within(rows, "actor_type", group, "-actor_id", "-position", "-id")
        own = _read([stretch], {**criteria.exact, "status": status})
        return _newest_first(Found([*found.ids, *own.ids], own.complete))
    return found


def find_deliveries(db: Database, criteria: Criteria, channels: Sequence[str]) -> Found:
    rows, stage = Delivery.objects.on(db), stretches(db, Delivery, criteria, channels)
    tests = {**criteria.exact, "channel": criteria.group}

    def by_status(tests: _Tests) -> Found:
        if stage is None:
            return _deliveries_by_status(db, criteria, tests)
        return _staged(db, stage, tests)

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
    elif stage is None and (order_key := criteria.exact.get("order_key")):
        sources = [rows.filter(order_key=order_key).order_by("-id")]
    else:
        return by_status(tests)
    found = _named(db, sources, tests, criteria.status, stage)
    is_only_recipient = recipient and criteria.exact.get("recipient", recipient) == recipient
    if criteria.status and is_only_recipient and not found.complete:
        # A busy recipient, as a task's function is, buries its few dead rows under the others.
        own = by_status({**tests, "recipient": recipient})
        return _newest_first(Found([*found.ids, *own.ids], own.complete and not criteria.text))
    return found


def _deliveries_by_status(db: Database, criteria: Criteria, tests: _Tests) -> Found:
    rows, status = Delivery.objects.on(db), criteria.status
    if status in (DeliveryStatus.PENDING, DeliveryStatus.IN_FLIGHT):
        queue = rows.filter(status=status, next_attempt_at__isnull=False)
        order = "digested", "next_attempt_at", "id"
        stretch = _within(queue, "channel", criteria.group, *order)
        return _read([stretch], {**tests, "channel": None})
    if not status:
        return _read([rows.order_by("-id")], tests)
    ended = rows.filter(status=status, finished_at__isnull=False)
    found = _read([ended.order_by("-finished_at", "-id")], tests)
    if status == DeliveryStatus.DEAD and criteria.group and not found.complete:
        # Other channels' dead rows may have filled that page. This index has the channel's own.
        dead = rows.filter(status=status, channel=criteria.group)
        stretch = _within(dead, "recipient", tests.get("recipient"), "id")
        own = _read([stretch], {**tests, "channel": None, "recipient": None})
        return Found(list(dict.fromkeys([*found.ids, *own.ids])), own.complete)
    return found


def find_instances(db: Database, criteria: Criteria, types: Sequence[str]) -> Found:
    rows = Instance.objects.on(db).order_by("actor_type", "actor_id")
    if criteria.text:
        wanted = [criteria.group] if criteria.group else types
        return _read([rows.filter(actor_type__in=wanted, actor_id__in=criteria.spellings)], {})
    if criteria.group:
        return _read([_within(rows, "actor_type", criteria.group, "actor_id")], {})
    return _read([rows.order_by("-id")], {})


def _within(rows: QuerySet[Any], column: str, group: str | None, *order: str) -> QuerySet[Any]:
    """One group's stretch of an index or, with no group, each in turn."""
    return (
        rows.filter(**{column: group}).order_by(*order) if group else rows.order_by(column, *order)
    )


def _named(
    db: Database,
    sources: Sequence[QuerySet[Any]],
    tests: _Tests,
    status: str | None,
    stage: Sequence[Stretch] | None,
) -> Found:
    """Of the rows that an id or a key leads to, those with the status or in the stage."""
    if stage is None:
        return _newest_first(_read(sources, {**tests, "status": status}))
    found = _read(sources, tests)
    ids = stages.among(db, sources[0].model._meta.db_table, found.ids, stage)
    return _newest_first(Found([*ids], found.complete))


def _staged(db: Database, stage: Iterable[Stretch], tests: _Tests) -> Found:
    wanted = {column: value for column, value in tests.items() if value}
    columns, values = ", ".join(["id", *wanted]), [*wanted.values(), 1]
    ids, complete = list[int](), True
    for stretch in stage:
        if len(ids) > MAX_LISTED:
            return Found(ids, complete=False)
        limit = MAX_EXAMINED if wanted or stretch.test else MAX_LISTED
        rows = stretch.first(db, columns, limit + 1)
        complete &= len(rows) <= limit
        ids += [id_ for id_, *stored in rows[:limit] if stored == values]
    # A row that moved on between two statements may have been read by both.
    return Found(list(dict.fromkeys(ids)), complete)


def _read(sources: Iterable[QuerySet[Any]], tests: _Tests) -> Found:
    wanted = {column: value for column, value in tests.items() if value}
    values = list(wanted.values())
    limit = MAX_EXAMINED if wanted else MAX_LISTED
    ids, complete = list[int](), True
    for source in sources:
        rows = list(source.values_list("id", *wanted)[: limit + 1])
        complete &= len(rows) <= limit
        ids += [id_ for id_, *stored in rows[:limit] if stored == values]
    return Found(ids, complete)


def _newest_first(found: Found) -> Found:
    return Found(sorted(set(found.ids), reverse=True), found.complete)
