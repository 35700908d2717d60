"""Take whole digests under a claim."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple
from uuid import UUID

from django_actors.codec import loads
from django_actors.db.ranges import Range
from django_actors.db.statements import Statement, adapt, as_uuid, id_list
from django_actors.db.tables import DELIVERY
from django_actors.deliveries.claim import ENOUGH_ENDED, Claim
from django_actors.deliveries.mail_addresses import copied_to
from django_actors.deliveries.store.queues import UNFINISHED, DeliveryQueue
from django_actors.deliveries.store.rows import DeliveryRow
from django_actors.identifiers import new_uuid
from django_actors.records import ClaimedDelivery
from django_actors.registry import channels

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
    """`limit` counts digests. Each goes when the first of its due rows would."""

    digested = True
    columns = Group._fields

    def take(self) -> list[ClaimedDelivery]:
        digests: list[list[ClaimedDelivery]] = []
        given_up: dict[Group, Sequence[int]] = {}

        def wants_more() -> bool:
            return len(digests) < self.limit and self.ended < ENOUGH_ENDED

        while wants_more() and (page := self.choose(_PAGE, _outside(given_up))):
            seen = set()
            for candidate, contest in takewhile(lambda _: wants_more(), page):
                group = Group._make([*candidate.more[:4], _uuid(candidate.more[4])])
                if group not in seen:
                    seen.add(group)
                    contest.passed(candidate)
                    ids = sorted(
                        id_ for (id_,) in self.db.rows(*group.rows.select("id", MAX_DIGEST_ROWS))
                    )
                    if (rows := self._sendable(group, ids)) and contest.admit(candidate):
                        digests.append(self.hold(rows, group.digest_id or new_uuid()))
                    else:
                        given_up[group] = [candidate.id, *ids]
        return [record for digest in digests for record in digest]

    def _sendable(self, group: Group, ids: Sequence[int]) -> list[DeliveryRow]:
        """All of the group's rows, or none: SKIP LOCKED alone would split it between claimers."""
        first = self.lock(ids[:1])
        rows = first and first + self.lock(ids[1:])
        same = [r for r in rows if _uuid(r.digest_id) == group.digest_id and r.status in UNFINISHED]
        is_held = any(row.claimed_by and not self.due.has(row) for row in rows)
        if is_held or len(same) < len(ids):
            return []
        rows = self.end_hopeless(rows)
        due = next(filter(self.due.has, rows), None)
        if due is None:
            return []
        return rows if group.digest_id else _with_the_same_readers(due, rows)


class DigestExpiry(Claim):
    """Ends the expired digests of a channel that this process cannot send digests on."""

    digested = True

    def take(self) -> list[ClaimedDelivery]:
        for name in self.channels or ():
            expired = self.due.due(DeliveryQueue(name, True, only_expired=True), UNFINISHED[0])
            ids = [id_ for (id_,) in self.db.rows(*expired.select("id", ENOUGH_ENDED))]
            self.end_hopeless([*filter(self.due.has, self.lock(ids))])
        return []


def _with_the_same_readers(due: DeliveryRow, rows: list[DeliveryRow]) -> list[DeliveryRow]:
    """Leave mails with other copies for another digest: each person reads just their own mails."""
    if due.channel not in channels or not channels[due.channel].sends_mail:
        return rows
    copies = copied_to(loads(due.payload))
    return [row for row in rows if copied_to(loads(row.payload)) == copies]


def _uuid(stored: Any) -> UUID | None:
    return as_uuid(stored) if stored else None


def _outside(groups: Mapping[Group, Sequence[int]]) -> Statement:
    """A condition for the rows of other groups."""
    ids = [0, *(id_ for of_group in groups.values() for id_ in of_group)]
    # These may run to many pages.
    long = [group.rows for group, known in groups.items() if len(known) > MAX_DIGEST_ROWS]
    tests = [f"id NOT IN ({id_list(ids)})", *(f"NOT ({rows.where})" for rows in long)]
    return " AND ".join(tests), [adapt(value) for rows in long for value in rows.params]
