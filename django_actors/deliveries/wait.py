"""Wait until a delivery (a row of the outbox) has ended, for `outbox.wait` and its async version.

The wait only polls the delivery's row, and never sends the delivery: a worker must do that. The
result is a `DeliveryReport`, which has the final status and the result or error. A row may be gone
because it was pruned (deleted some time after it ended) or erased (by `outbox.erase`).
"""

import asyncio
from uuid import UUID

from asgiref.sync import sync_to_async
from django.db.models import Q

from django_actors import tenants
from django_actors.conf import call_timeout
from django_actors.current_turn import refuse_inside_turn
from django_actors.db import database
from django_actors.deliveries.outcomes import report_on
from django_actors.exceptions import DeliveryGone
from django_actors.identifiers import parse_uuid
from django_actors.models import Delivery
from django_actors.records import DeliveryReport
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline

#: The most seconds between two checks.
_LONGEST_PAUSE = 0.1


class Wait:
    """One wait for one delivery. Call `run` or `arun`, which return the delivery's report."""

    def __init__(self, delivery_id: UUID | str, timeout: clock.Duration | None) -> None:
        # An actor's operation (a "turn") must not wait, since it holds its actor's lock.
        refuse_inside_turn("a delivery")
        self.id, self.given = parse_uuid(delivery_id, "delivery_id"), str(delivery_id)[:100]
        self.deadline = Deadline(call_timeout(timeout))
        #: The database of the first check, which later checks keep to.
        self.alias: str | None = None

    def run(self) -> DeliveryReport:
        while not (report := self._check()):
            self.deadline.pause(_LONGEST_PAUSE)
        return report

    async def arun(self) -> DeliveryReport:
        while True:
            if report := await sync_to_async(self._check)():
                return report
            await asyncio.sleep(self.deadline.next_pause(_LONGEST_PAUSE))

    def _check(self) -> DeliveryReport | None:
        """Return the report if the delivery has ended, and otherwise None.

        Raises `DeliveryGone` if the caller can see no such row, and `TimeoutError` once the time is
        up.
        """
        db, is_last_check = database(self.alias), not self.deadline.remaining
        self.alias = db.alias
        rows = Delivery.objects.on(db).filter(Q(delivery_id=self.id))
        # Each poll reads few columns, since the payload may be large. `tenants.of_row` needs
        # `carried` and `isolated_by`, which say for which tenant (customer) the row was enqueued.
        # Another tenant's delivery is treated as if it did not exist.
        found = db.retrying(rows.only("finished_at", "carried", "isolated_by").first)
        if found is None or tenants.differ(tenants.current(), tenants.of_row(found)):
            raise DeliveryGone(
                f"There is no delivery {self.given!r}. It was pruned or erased, or the "
                "transaction that enqueued it has not committed."
            )
        row = db.retrying(rows.first) if found.finished_at else None
        # Between the two reads, the row may have been deleted, or retried by an operator.
        if row and row.finished_at:
            return report_on(row)
        if is_last_check:
            hint = " A worker cannot see what this open transaction has enqueued."
            raise TimeoutError(
                f"Delivery {self.id} has not ended within {self.deadline.seconds:g} s, and goes "
                f"on.{hint if db.in_transaction else ''}"
            )
        return None
