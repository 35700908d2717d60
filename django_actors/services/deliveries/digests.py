"""Take whole digests under a claim."""

from typing import Any, NamedTuple
from uuid import UUID

from django_actors.db.database import Statement, as_uuid
from django_actors.db.fields import read_time
from django_actors.db.lanes import UNFINISHED
from django_actors.db.ranges import Range
from django_actors.db.rows import DELIVERY
from django_actors.identifiers import new_uuid
from django_actors.records import ClaimedDelivery, DeliveryStatus
from django_actors.services.deliveries.claim import ENOUGH_ENDED, Claim

MAX_DIGEST_ROWS = 500
_PAGE = 200


class Group(NamedTuple):
    channel: str
    recipient: str
    digest_key: str
    isolated_by: str | None
    digest_id: UUID | None

    @property
    def rows(self) -> Range:
        if self.digest_id:
            where = "digest_id IS NOT NULL AND digest_id = %s AND status IN (%s, %s)"
            return Range(DELIVERY, "next_attempt_at, id", where, (self.digest_id, *UNFINISHED))
        where = (
            "channel = %s AND recipient = %s AND digest_key = %s AND digest_id IS NULL "
            "AND status = 'pending' AND COALESCE(isolated_by, '') = %s"
        )
        return Range(DELIVERY, "next_attempt_at, id", where, (*self[:3], self.isolated_by or ""))


class DigestClaim(Claim):
    """`limit` counts digests."""

    digested = True

    def take(self) -> list[ClaimedDelivery]:
        digests: list[list[ClaimedDelivery]] = []
        given_up: set[Group] = set()
        unseen: Statement = "1 = 1", ()

        def wants_more() -> bool:
            return len(digests) < self.limit and self.ended < ENOUGH_ENDED

        while wants_more() and (page := self.oldest(_PAGE, unseen, *Group._fields)):
            groups = [Group._make([*row[2:6], row[6] and as_uuid(row[6])]) for row in page]
            for group in dict.fromkeys(groups):
                if wants_more() and group not in given_up:
                    if records := self.take_group(group):
                        digests.append(records)
                    else:
                        given_up.add(group)
            due_at, id_ = read_time(page[-1][0]), page[-1][1]
            later = "next_attempt_at >= %s AND (next_attempt_at > %s OR id > %s)"
            unseen = later, [due_at, due_at, id_]
            if groups[-1] in given_up:
                # It may run to many pages.
                rows = groups[-1].rows
                unseen = f"{later} AND NOT ({rows.where})", [*unseen[1], *rows.params]
        return [record for digest in digests for record in digest]

    def take_group(self, group: Group) -> list[ClaimedDelivery]:
        rows = self.lock_whole(group)
        if any(row.status == DeliveryStatus.IN_FLIGHT and not row.is_due for row in rows):
            return []
        rows = self.end_hopeless(rows)
        if not any(row.is_due for row in rows):
            return []
        return self.hold(rows, group.digest_id or new_uuid())

    def lock_whole(self, group: Group) -> list[Any]:
        """All of the group's rows, or none: SKIP LOCKED alone would split it between claimers."""
        ids = sorted(id_ for (id_,) in self.db.rows(*group.rows.select("id", MAX_DIGEST_ROWS)))
        first = self.lock(ids[:1])
        rows = first and first + self.lock(ids[1:])
        unchanged = [r for r in rows if r.digest_id == group.digest_id and r.status in UNFINISHED]
        return rows if len(unchanged) == len(ids) else []
