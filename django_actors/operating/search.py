"""Which rows match a search, at a cost that does not grow with the table.

Each statement reads a bounded stretch of one index, in that index's order. Conditions that the
index does not hold are tested here: given them, a planner may read the whole table to find
nothing. No ORDER BY names a column that the WHERE fixes, which would make MariaDB sort.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from django_actors.db import Database
from django_actors.db.inspection import inspector
from django_actors.exceptions import InvalidPayload
from django_actors.identifiers import exact_id, parse_uuid
from django_actors.models import Delivery, Instance, Message
from django_actors.records import UNFINISHED, DeliveryStatus
from django_actors.registry import actor_types

MAX_LISTED = 1_000
MAX_EXAMINED = 10_000
MAX_TYPES = 200


@dataclass(frozen=True, slots=True)
class Criteria:
    text: str = ""
    status: str | None = None
    #: An actor type or a channel.
    group: str | None = None

    @property
    def uuid(self) -> UUID | None:
        return parse_uuid(self.text, "The search")

    @property
    def spellings(self) -> list[str]:
        """As it was typed, and without the spaces that pasting adds."""
        return [text for text in {self.text, self.text.strip()} if is_storable(text)]


@dataclass(frozen=True, slots=True)
class Found:
    ids: list[int]
    #: False if more rows may match.
    complete: bool


def is_storable(text: str) -> bool:
    try:
        exact_id(text, "The text")
    except InvalidPayload:
        return False
    return True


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
    rows, status, group = Message.objects.on(db), criteria.status, criteria.group
    tests = {"status": status, "actor_type": group}
    if criteria.text:
        sources = [rows.filter(idempotency_key__in=criteria.spellings)]
        sources += [
            latest(db, [group] if group else types, actor_id, in_mailbox=in_mailbox)
            for actor_id in criteria.spellings
            for in_mailbox in (True, False)
        ]
        if criteria.uuid:
            sources.insert(0, rows.filter(request_id=criteria.uuid))
        return _newest_first(_read(sources, tests))
    if status in UNFINISHED:
        queue = rows.filter(status=status, queued_at__isnull=False)
        return _read([_within(queue, "actor_type", group, "queued_at")], {})
    newest = (
        rows.filter(status=status).order_by("-finished_at", "-id")
        if status
        else rows.order_by("-id")
    )
    found = _read([newest], {"actor_type": group})
    if group and not found.complete and len(found.ids) < MAX_LISTED:
        # A quiet type is buried under the others, but its own stretch of an index is short.
        own = _read([_within(rows, "actor_type", group, "-actor_id", "-position", "-id")], tests)
        return _newest_first(Found([*found.ids, *own.ids], own.complete))
    return found


def find_deliveries(db: Database, criteria: Criteria) -> Found:
    if not criteria.text:
        return _deliveries_by_status(db, criteria, {})
    rows = Delivery.objects.on(db)
    sources = [
        rows.filter(idempotency_key__in=criteria.spellings),
        rows.filter(digest_key__in=criteria.spellings),
        *(rows.filter(recipient=text).order_by("-id") for text in criteria.spellings),
    ]
    if criteria.uuid:
        columns = "delivery_id", "sent_by", "digest_id"
        sources += [rows.filter(**{column: criteria.uuid}) for column in columns]
    found = _read(sources, {"status": criteria.status, "channel": criteria.group})
    if criteria.status and criteria.text.strip() and not found.complete:
        # A busy recipient, as a task's function is, buries its few dead rows under the others.
        own = _deliveries_by_status(db, criteria, {"recipient": criteria.text.strip()})
        found = Found([*found.ids, *own.ids], complete=False)
    return _newest_first(found)


def _deliveries_by_status(db: Database, criteria: Criteria, tests: dict[str, str | None]) -> Found:
    rows, status = Delivery.objects.on(db), criteria.status
    if status in (DeliveryStatus.PENDING, DeliveryStatus.IN_FLIGHT):
        queue = rows.filter(status=status, next_attempt_at__isnull=False)
        order = "digested", "next_attempt_at", "id"
        return _read([_within(queue, "channel", criteria.group, *order)], tests)
    tests = {**tests, "channel": criteria.group}
    if status:
        ended = rows.filter(status=status, finished_at__isnull=False)
        return _read([ended.order_by("-finished_at", "-id")], tests)
    return _read([rows.order_by("-id")], tests)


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


def _read(sources: Iterable[QuerySet[Any]], tests: dict[str, str | None]) -> Found:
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
