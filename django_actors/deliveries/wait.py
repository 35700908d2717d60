import asyncio
from uuid import UUID

from asgiref.sync import sync_to_async
from django.db.models import Q

from django_actors import tenants
from django_actors.conf import seconds_of
from django_actors.current_turn import refuse_inside_turn
from django_actors.db import database
from django_actors.deliveries.outcomes import report_on
from django_actors.exceptions import DeliveryGone
from django_actors.identifiers import parse_uuid
from django_actors.models import Delivery
from django_actors.records import DeliveryReport
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline

_LONGEST_PAUSE = 0.1


class Wait:
    def __init__(self, delivery_id: UUID | str, timeout: clock.Duration | None) -> None:
        refuse_inside_turn("a delivery")
        self.id, self.given = parse_uuid(delivery_id, "delivery_id"), str(delivery_id)[:100]
        self.deadline = Deadline(seconds_of(timeout))
        self.alias: str | None = None

    def run(self) -> DeliveryReport:
        while not (report := self._look()):
            self.deadline.pause(_LONGEST_PAUSE)
        return report

    async def arun(self) -> DeliveryReport:
        while True:
            if report := await sync_to_async(self._look)():
                return report
            await asyncio.sleep(self.deadline.next_pause(_LONGEST_PAUSE))

    def _look(self) -> DeliveryReport | None:
        db, is_last = database(self.alias), not self.deadline.remaining
        self.alias = db.alias
        rows = Delivery.objects.on(db).filter(Q(delivery_id=self.id))
        found = db.retrying(rows.only("finished_at", "carried", "isolated_by").first)
        if found is None or tenants.differ(tenants.current(), tenants.of_row(found)):
            raise DeliveryGone(
                f"There is no delivery {self.given!r}. It was pruned or erased, or the "
                "transaction that enqueued it has not committed."
            )
        row = db.retrying(rows.first) if found.finished_at else None
        if row and row.finished_at:
            return report_on(row)
        if is_last:
            unseen = " A worker cannot see what this open transaction has enqueued."
            raise TimeoutError(
                f"Delivery {self.id} has not ended within {self.deadline.seconds:g} s, and goes "
                f"on.{unseen * db.in_transaction}"
            )
        return None
