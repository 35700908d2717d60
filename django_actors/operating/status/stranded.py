"""Unfinished messages that no code in this process can run."""

from collections.abc import Iterable, Iterator

from django.db.models import OuterRef, Subquery
from django.utils.translation import gettext

from django_actors.carried import lacking
from django_actors.db import Database, ranges
from django_actors.mailbox.store import counts
from django_actors.models import Instance, Message
from django_actors.operating.status.figures import (
    Count,
    Queue,
    Stranded,
    Tally,
)
from django_actors.registry import actor_types

#: How many of a type's first messages are searched for operations that no code defines.
SAMPLE = 1_000


def find_stranded(db: Database, queues: Iterable[Queue]) -> Iterator[Stranded]:
    """Each operation is judged by its oldest message, which is the one that a deploy left."""
    queries = {
        (queue.name, status): counts.messages(status, queue.name).tally("operation", SAMPLE)
        for queue in queues
        if queue.backlog or queue.scheduled
        for status in ("pending", "scheduled")
    }
    found: dict[tuple[str, str], Count] = {}
    oldest = []
    for (actor_type, _), operations in ranges.tallies(db, queries).items():
        tally = Tally(operations, SAMPLE)
        for name, (_, id_) in operations.items():
            found[actor_type, name] = found.get((actor_type, name), Count()) + tally.of(name)
            oldest.append(id_)
    instance = Instance.objects.on(db).filter(
        actor_type=OuterRef("actor_type"), actor_id=OuterRef("actor_id")
    )
    rows = (
        Message.objects.on(db)
        .filter(pk__in=oldest)
        .annotate(version=Subquery(instance.values("state_version")))
    )
    stranded = {}
    for actor_type, name, arguments, version, isolated_by in rows.values_list(
        "actor_type", "operation", "arguments", "version", "isolated_by"
    ):
        count = found[actor_type, name]
        if reason := _missing_code(actor_type, name):
            stranded[actor_type, name] = Stranded(actor_type, name, count, reason)
        elif reason := lacking(isolated_by) or _other_code(
            actor_type, name, arguments, version or 0
        ):
            at_least_one = Count(1, count != Count(1))
            stranded[actor_type, name] = Stranded(actor_type, name, at_least_one, reason)
    return (stranded[key] for key in sorted(stranded))


def _missing_code(actor_type: str, name: str) -> str | None:
    if actor_type not in actor_types:
        return gettext("no such actor type")
    return None if name in actor_types[actor_type].operations else gettext("no such operation")


def _other_code(actor_type: str, name: str, arguments: Iterable[str], version: int) -> str | None:
    kind = actor_types[actor_type]
    operation = kind.operations[name]
    if version > kind.cls.state_version:
        words = gettext("state is stored at version %(stored)d, but the code is at %(code)d")
        return words % {"stored": version, "code": kind.cls.state_version}
    required = set(operation.names) - set(operation.defaults)
    if operation.report_type or required <= set(arguments) <= set(operation.names):
        return None
    return gettext("the stored arguments do not fit the operation's parameters")
