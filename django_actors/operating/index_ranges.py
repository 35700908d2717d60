"""The rows that a stage or a period stands for in a list: those that a status would count."""

from collections.abc import Sequence
from dataclasses import replace

from django_actors.db import Database, ranges
from django_actors.db.statements import id_list
from django_actors.db.tables import DELIVERY, MESSAGE
from django_actors.deliveries.store.queues import Due
from django_actors.models import Delivery, Message
from django_actors.operating import status
from django_actors.operating.criteria import Criteria
from django_actors.operating.status import stages
from django_actors.operating.status.stages import DONE, Stretch
from django_actors.records import DeliveryStatus, MessageStatus
from django_actors.timing import clock

_STORED = {MESSAGE: MessageStatus.values, DELIVERY: DeliveryStatus.values}


def stretches(
    db: Database, model: type[Message | Delivery], criteria: Criteria, groups: Sequence[str]
) -> list[Stretch] | None:
    """None if the criteria name neither."""
    table, asked = model._meta.db_table, criteria.status
    statuses = DONE[table] if asked == "done" else [asked] if asked else _STORED[table]
    if criteria.finished:
        ended = [ranges.finished(table, each, *criteria.finished) for each in statuses]
        return [Stretch(replace(rows, order="finished_at DESC")) for rows in ended]
    if asked == "done":
        return [Stretch(ranges.ended(table, each)) for each in statuses]
    if not asked or asked in _STORED[table]:
        return None
    names, now = [criteria.group] if criteria.group else groups, clock.now(db)
    if model is Message:
        return [each for name in names for each in stages.of_actor_type(name, now).get(asked, ())]
    due = Due(db, now, db.now())
    found = [each for name in names for each in stages.of_channel(name, due).get(asked, ())]
    return _without_heads(db, names, found) if asked == "held" else found


def _without_heads(db: Database, channels: Sequence[str], held: list[Stretch]) -> list[Stretch]:
    """Until a claim has it lead, the first of an order key can be held with none ahead of it."""
    reasons = status.held_in_order(db, channels, status.CAP)
    heads = [head.delivery_id for reason in reasons for head in reason.heads]
    ids = [*Delivery.objects.on(db).filter(delivery_id__in=heads).values_list("pk", flat=True)]
    return [replace(each, test=f"id NOT IN ({id_list(ids)})") for each in held] if ids else held
