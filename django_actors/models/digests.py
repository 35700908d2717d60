"""Taking whole digests under a claim."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple
from uuid import UUID

from django.db.models import Q

from django_actors.identifiers import new_uuid
from django_actors.models.claims import ENOUGH_ENDED, IN_FLIGHT, PENDING, Claim
from django_actors.records import ClaimedDelivery

if TYPE_CHECKING:
    from django_actors.models import Delivery

MAX_DIGEST_ROWS = 500
_PAGE = 200


class Group(NamedTuple):
    channel: str
    recipient: str
    digest_key: str
    digest_id: UUID | None

    @property
    def rows(self) -> Q:
        if self.digest_id:
            return Q(digest_id=self.digest_id, status__in=[PENDING, IN_FLIGHT])
        return Q(**self._asdict(), status=PENDING)


class DigestClaim(Claim):
    """One call of `Delivery.objects.claim_digest`."""

    digested = True

    def take(self) -> list[ClaimedDelivery]:
        digests: list[list[ClaimedDelivery]] = []
        given_up: set[Group] = set()
        unseen = Q()

        def wants_more() -> bool:
            return len(digests) < self.limit and self.ended < ENOUGH_ENDED

        while wants_more() and (page := self.oldest(_PAGE, unseen, *Group._fields)):
            for group in dict.fromkeys(Group(*row[2:]) for row in page):
                if wants_more() and group not in given_up:
                    if records := self.take_group(group):
                        digests.append(records)
                    else:
                        given_up.add(group)
            due_at, id_, *last = page[-1]
            unseen = Q(next_attempt_at__gte=due_at) & ~Q(next_attempt_at=due_at, id__lte=id_)
            if Group(*last) in given_up:
                # It may run to many pages.
                unseen &= ~Group(*last).rows
        return [record for digest in digests for record in digest]

    def take_group(self, group: Group) -> list[ClaimedDelivery]:
        rows = self.lock_whole(group)
        if any(row.status == IN_FLIGHT and not self.is_due(row) for row in rows):
            return []
        rows = self.end_hopeless(rows)
        if not any(map(self.is_due, rows)):
            return []
        return self.hold(rows, digest_id=group.digest_id or new_uuid())

    def lock_whole(self, group: Group) -> list[Delivery]:
        """All of the group's rows, or none: SKIP LOCKED alone would split it between claimers."""
        members = self.deliveries.filter(group.rows).order_by("next_attempt_at", "id")
        ids = sorted(members.values_list("pk", flat=True)[:MAX_DIGEST_ROWS])
        first = self.lock(ids[:1])
        rows = first and first + self.lock(ids[1:])
        unchanged = [
            row
            for row in rows
            if row.digest_id == group.digest_id and row.status in (PENDING, IN_FLIGHT)
        ]
        return rows if len(unchanged) == len(ids) else []
