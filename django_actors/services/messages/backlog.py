"""The earlier mail that a caller should keep its hands off."""

import math
from datetime import timedelta

from django_actors.db import Busy, Database, Tries, mail
from django_actors.identifiers import Address
from django_actors.models import Worker
from django_actors.models.workers import LIVE_SECONDS
from django_actors.registry import find_operation
from django_actors.services.messages import pace

_MARGIN = 1.25


class LeftForWorker(Busy):
    """The caller waits without the actor's lock, which would only keep a worker out."""


def require_passable(tries: Tries, address: Address, before: int | None = None) -> None:
    """Raises `LeftForWorker` unless the caller can run the mail that is ahead of this place."""
    head = next(iter(mail.front(tries.db, address, 1)), None)
    if head is None or (before is not None and head.place >= before):
        return
    if head.crashes is not None:
        raise LeftForWorker(f"{head.operation} may have crashed, and needs a worker")
    if find_operation(address.actor_type, head.operation) is None:
        lacking = f"{address.actor_type} has no operation {head.operation!r}"
        raise LeftForWorker(f"in this process, {lacking}")
    if is_too_long(tries, address, before):
        raise LeftForWorker("a worker is running more earlier mail than fits in the time-out")


def is_too_long(tries: Tries, address: Address, before: int | None) -> bool:
    """Whether a caller's transaction would run out of time, and undo what a worker would keep."""
    db, seconds = tries.db, pace.seconds_each(address)
    if not seconds or not tries.in_callers_transaction or db.one_writer:
        return False
    too_many = math.floor(tries.remaining / seconds / _MARGIN) + 1
    return mail.has_at_least(db, address, too_many, before) and _has_worker(db, address)


def _has_worker(db: Database, address: Address) -> bool:
    since = db.now() - timedelta(seconds=LIVE_SECONDS)
    live = Worker.objects.on(db).filter(heartbeat_at__gte=since)
    return any(address.actor_type in types for types in live.values_list("actor_types", flat=True))
