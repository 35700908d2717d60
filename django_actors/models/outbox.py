"""Every change to a delivery. Nothing else writes to that table.

A change that takes rows or ids needs them locked. One that takes claimed records states their
credential, which they must share, and so does nothing once that claim is lost.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from django_actors.codec import loads
from django_actors.db import Database
from django_actors.db.database import SQL, Statement, adapt
from django_actors.db.rows import DELIVERY, reply_columns
from django_actors.models.delivery import Delivery
from django_actors.records import ClaimedDelivery, DeliveryStatus
from django_actors.timing import clock

Records = Sequence[ClaimedDelivery]

_PENDING = {"status": DeliveryStatus.PENDING.value}
_UNCLAIMED = {"claimed_by": None, "claimed_at": None, "claim_expires_at": None}
_CLAIM_OVER = {**_UNCLAIMED, "lost_claims": 0}
_ATTEMPTED = {**_CLAIM_OVER, "attempts": SQL("attempts + 1")}


class Outbox:
    def __init__(self, db: Database) -> None:
        self.db = db

    def add(self, content: dict[str, Any], due_at: datetime, *, unique: bool) -> Delivery | None:
        """Store a pending delivery. With `unique`, None if its key or its id has a row already."""
        # A claim is what ends an expired row, so it comes due no later than that.
        due_at = min(due_at, content["expires_at"] or due_at)
        columns = {**content, **_PENDING, "next_attempt_at": due_at}
        id_ = self.db.insert(DELIVERY, columns, unique=unique)
        if id_ is None:
            return None
        self.db.hint(DELIVERY)
        times = {k: clock.for_project(v) for k, v in columns.items() if isinstance(v, datetime)}
        values = {name: loads(columns[name] or "null") for name in ("payload", "carried")}
        row = Delivery(id=id_, **{**columns, **times, **values})
        row._state.adding, row._state.db = False, self.db.alias
        return row

    def claim(
        self, rows: Sequence[Delivery], by: str, at: datetime, until: datetime, digest: UUID | None
    ) -> None:
        """Put pending rows in flight, and take over those that are. It seals a digest."""
        taken_over = [row.pk for row in rows if row.status == DeliveryStatus.IN_FLIGHT]
        self.db.update(DELIVERY, taken_over, {"lost_claims": SQL("lost_claims + 1")})
        credential = {"claimed_by": by, "claimed_at": at, "claim_count": SQL("claim_count + 1")}
        columns = {"status": DeliveryStatus.IN_FLIGHT.value, "claim_expires_at": until}
        ids = [row.pk for row in rows]
        self.db.update(DELIVERY, ids, {**credential, **columns, "digest_id": digest})

    # Under a claim. Each gives how many of the claims held.

    def lock_held(self, records: Records) -> dict[int, bool]:
        """Lock those whose claim holds, and give for each id whether it owes a report."""
        ids = [record.id for record in records]
        rows = self.db.lock(DELIVERY, ids, "id, reply_id", _credential(records[0]))
        return {id_: reply_id is not None for id_, reply_id in rows}

    def extend(self, records: Records, until: datetime) -> int:
        return self._update_held(records, {"claim_expires_at": until})

    def release(self, records: Records) -> int:
        """They were never handed to their channel, so it costs no attempt."""
        return self._update_held(records, {**_PENDING, **_UNCLAIMED})

    def postpone(self, records: Records, error: str | None, until: datetime) -> int:
        again = {**_PENDING, "error": error, "next_attempt_at": until}
        return self._update_held(records, {**again, **_ATTEMPTED})

    def finish(
        self, records: Records, status: str, error: str | None, result: str | None, now: datetime
    ) -> int:
        ended = _ended(status, error, now)
        return self._update_held(records, {**ended, "result": result, **_ATTEMPTED})

    def _update_held(self, records: Records, columns: dict[str, Any]) -> int:
        ids = [record.id for record in records]
        return self.db.update(DELIVERY, ids, columns, where=_credential(records[0]))

    # With no claim

    def stop(self, row: Delivery, status: DeliveryStatus, error: str, now: datetime) -> None:
        """End it with no further attempt."""
        self.db.update(DELIVERY, [row.pk], {**_ended(status, error, now), **_CLAIM_OVER})
        row.status, row.error = status.value, error

    def revive(self, ids: Sequence[int], digest: UUID | None, now: datetime) -> None:
        """Make dead rows due, with their attempts back and with no expiry that has passed."""
        afresh = {"attempts": 0, "error": None, "finished_at": None, "digest_id": digest}
        self.db.update(DELIVERY, ids, {**_PENDING, **afresh, "next_attempt_at": now})
        self.db.update(DELIVERY, ids, {"expires_at": None}, ("expires_at <= %s", [adapt(now)]))
        self.db.hint(DELIVERY)

    def forget_reports(self, ids: Sequence[int]) -> None:
        self.db.update(DELIVERY, ids, reply_columns(None))

    def delete(self, ids: Sequence[int]) -> int:
        return self.db.delete(DELIVERY, ids)


def _credential(claim: ClaimedDelivery) -> Statement:
    given = [claim.claimed_by, adapt(claim.claimed_at), claim.claim_count]
    return "claimed_by = %s AND claimed_at = %s AND claim_count = %s", given


def _ended(status: str, error: str | None, now: datetime) -> dict[str, Any]:
    return {"status": str(status), "error": error, "next_attempt_at": None, "finished_at": now}
