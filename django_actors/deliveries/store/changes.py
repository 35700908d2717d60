"""Every change to a delivery. Nothing else writes to that table.

A change that takes rows or ids needs them locked. One that takes claimed records states their
credential, which they must share, and so does nothing once that claim is lost.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models.base import ModelState

from django_actors.codec import loads
from django_actors.db import Database
from django_actors.db.buffer import Buffer
from django_actors.db.statements import NULL, SQL, Statement, adapt, by_id_cases
from django_actors.db.tables import DELIVERY, DROPPED_REPLY, HASH_OF_KEY, VACANCY
from django_actors.deliveries.store import order_groups, positions
from django_actors.identifiers import DeliveryKey
from django_actors.models.delivery import Delivery
from django_actors.models.key_hash import hash_delivery_keys
from django_actors.records import ClaimedDelivery, DeliveryStatus
from django_actors.timing import clock

Records = Sequence[ClaimedDelivery]

_PENDING = {"status": DeliveryStatus.PENDING.value}
_AGAIN = {**_PENDING, "track": positions.COMPETING}
_UNCLAIMED = {"claimed_by": None, "claimed_at": None, "claim_expires_at": None}
_CLAIM_OVER = {**_UNCLAIMED, "lost_claims": 0}
# In this order, since MySQL lets each assignment see those before it.
_ANSWERED = {"attempted_by": SQL("claimed_by"), "attempted_at": SQL("claimed_at"), **_CLAIM_OVER}
_ATTEMPTED = {**_ANSWERED, "attempts": SQL("attempts + 1")}
_UNSENT = {"unsent_claims": SQL("COALESCE(unsent_claims, 0) + 1")}
_LEADING = {"convoy": SQL("convoy - 1"), "track": positions.COMPETING}
_JSON = "payload", "fields_set", "carried", "reply_arguments"
_BLANK = dict.fromkeys(field.attname for field in Delivery._meta.concrete_fields) | {
    "attempts": 0,
    "claim_count": 0,
    "lost_claims": 0,
}


class DeliveryStore:
    def __init__(self, db: Database) -> None:
        self.db = db

    def add(self, content: dict[str, Any], due_at: datetime, *, unique: bool) -> Delivery | None:
        """Store a pending delivery. With `unique`, None if its key or its id has a row already."""
        buffer = None if unique else Buffer.of(self.db)
        columns = _new(content, due_at, buffer)
        if buffer:
            buffer.add(Delivery, columns)
            return self._as_row(None, columns)
        return self._added(self.db.insert(DELIVERY, columns, unique=unique), columns)

    def add_with_new_key(self, content: dict[str, Any], due_at: datetime) -> Delivery | None:
        """Store a keyed delivery in one round trip.

        Return None, with nothing stored, if the key has a delivery or a hash, or if this connection
        needs several round trips.
        """
        db, columns, key = self.db, _new(content, due_at, None), DeliveryKey.of(content)
        # Looked at last, since until the INSERT another sender's could be sent and pruned.
        was_pruned = (
            f"delivery_id = %s AND EXISTS ({HASH_OF_KEY})",
            [content["delivery_id"].hex, key.digest.hex],
        )
        original = db.id_by(DELIVERY, key._asdict())
        id_ = db.insert_at_once(DELIVERY, columns, unless=original, undo_where=was_pruned)
        return self._added(id_, columns)

    def _added(self, id_: int | None, columns: dict[str, Any]) -> Delivery | None:
        if id_ is None:
            return None
        self.db.notify(DELIVERY)
        return self._as_row(id_, columns)

    def _as_row(self, id_: int | None, columns: dict[str, Any]) -> Delivery:
        values = {**_BLANK, **columns, "id": id_}
        if values["mail_address"] is NULL:
            values["mail_address"] = None
        for name in _JSON:
            values[name] = values[name] and loads(values[name])
        for name in "created_at", "next_attempt_at", "expires_at":
            values[name] = values[name] and clock.for_project(values[name])
        # As unpickling makes one. The constructor would take a fifth of a bulk enqueue's time.
        row, state = Delivery.__new__(Delivery), ModelState()
        state.adding, state.db = False, self.db.alias
        vars(row).update(values, _state=state)
        return row

    # Waiting

    def wake(self, onto: Mapping[int, int]) -> None:
        """Put sleeping rows on these tracks."""
        self.db.update(DELIVERY, [*onto], {"track": by_id_cases(onto)})

    def lead(self, ids: Sequence[int]) -> None:
        """Each is the first of its convoy, which has no leader."""
        self.db.update(DELIVERY, ids, _LEADING)

    def keep_leading(self, ids: Sequence[int]) -> None:
        """Others count on these, so on no node may they end unseen before the commit."""
        self.db.touch_locked_rows(DELIVERY, ids)

    def hold_back(self, ids: Sequence[int]) -> None:
        """The leaders of their convoys are locked too."""
        self.db.update(DELIVERY, ids, {"convoy": SQL("convoy | 1"), "track": positions.HELD})

    def _pass_on(self, channels: Mapping[int, str], *, led: bool) -> None:
        """A row of each of these convoys has ended. It waits for no lock, so that no ack does."""
        fronts = order_groups.fronts(self.db, channels)
        first = {front.follower: number for number, front in fronts.items() if front.follower}
        following = "convoy IS NOT NULL", ()
        free = self.db.lock(DELIVERY, [*first] if led else [], "id", following, wait=False)
        self.lead([id_ for (id_,) in free])
        vacant = [first[id_] for id_ in first.keys() - {id_ for (id_,) in free}]
        self.db.insert_many(VACANCY, [{"channel": channels[n], "convoy": n} for n in vacant])
        if first:
            self.db.notify(DELIVERY)

    # Claiming

    def lose_claim(self, id_: int, failures: str) -> None:
        columns = {"lost_claims": SQL("lost_claims + 1"), "failures": failures}
        self.db.update(DELIVERY, [id_], columns)

    def claim(
        self, ids: Sequence[int], by: str, at: datetime, until: datetime, digest: UUID | None
    ) -> None:
        """Put pending rows in flight, and take over those that are. It seals a digest."""
        credential = {"claimed_by": by, "claimed_at": at, "claim_count": SQL("claim_count + 1")}
        columns = {"status": DeliveryStatus.IN_FLIGHT.value, "claim_expires_at": until}
        self.db.update(DELIVERY, ids, {**credential, **columns, "digest_id": digest})

    # Under a claim. Each gives how many of the claims held.

    def lock_held(self, records: Records, *, wait: bool) -> dict[int, tuple[bool, bool]]:
        """Lock those whose claim holds. For each id: is a report owed, and was it interrupted?"""
        ids, columns = [record.id for record in records], "id, reply_id, interrupted_at"
        rows = self.db.lock(DELIVERY, ids, columns, _credential(records[0]), wait=wait)
        return {id_: (reply is not None, stop is not None) for id_, reply, stop in rows}

    def extend(self, records: Records, until: datetime) -> int:
        return self._update_held(records, {"claim_expires_at": until})

    def release(self, records: Records) -> int:
        """They were never handed to their channel, so it costs no attempt."""
        return self._update_held(records, {**_PENDING, **_UNCLAIMED, **_UNSENT})

    def snooze(self, records: Records, until: datetime, *, unsent: bool) -> int:
        over = {**_UNCLAIMED, **_UNSENT} if unsent else _ANSWERED
        return self._update_held(records, {**_AGAIN, "next_attempt_at": until, **over})

    def postpone(
        self, records: Records, error: str | None, failures: str | None, until: datetime
    ) -> int:
        again = {**_AGAIN, "error": error, "failures": failures, "next_attempt_at": until}
        return self._update_held(records, {**again, **_ATTEMPTED})

    def finish(
        self,
        records: Records,
        status: str,
        error: str | None,
        result: str | None,
        failures: str | None,
        now: datetime,
        result_fields_set: str | None,
    ) -> int:
        columns = {**_ended(status, error, now), "result": result, **_ATTEMPTED}
        if result_fields_set:
            columns["result_fields_set"] = result_fields_set
        held = self._update_held(
            records, {**columns, "failures": failures} if failures else columns
        )
        ordered = {
            order_groups.of(r.channel, r.order_key): r.channel for r in records if r.order_key
        }
        self._pass_on(ordered, led=True)
        return held

    def _update_held(self, records: Records, columns: dict[str, Any]) -> int:
        ids = [record.id for record in records]
        return self.db.update(DELIVERY, ids, columns, where=_credential(records[0]))

    # With no claim

    def reencrypt(self, id_: int, columns: Mapping[str, str]) -> None:
        """The same values, with their secrets under another key."""
        self.db.update(DELIVERY, [id_], columns)

    def end_snooze(self, records: Records, now: datetime) -> None:
        """For those that nobody has claimed since."""
        for record in records:
            same = "status = 'pending' AND claim_count = %s", [record.claim_count]
            self.db.update(DELIVERY, [record.id], {"next_attempt_at": now}, where=same)

    def reschedule(self, row: Delivery, due_at: datetime, now: datetime) -> None:
        """Correct a wait that a wrong clock had dated, and the stamp that the wait counts from."""
        stamp = "attempted_at" if row.attempted_at else "created_at"
        self.db.update(DELIVERY, [row.pk], {"next_attempt_at": due_at, stamp: now})

    def shorten_claim(self, id_: int, until: datetime) -> None:
        """Correct an expiry that a wrong clock had dated. The claim's holder can still ack."""
        self.db.update(DELIVERY, [id_], {"claim_expires_at": until})

    def interrupt(self, row: Delivery, now: datetime) -> None:
        self.db.update(DELIVERY, [row.pk], {"interrupted_at": row.interrupted_at or now})

    def stop(self, row: Delivery, status: DeliveryStatus, error: str, now: datetime) -> None:
        """End it with no further attempt."""
        self.db.update(DELIVERY, [row.pk], {**_ended(status, error, now), **_CLAIM_OVER})
        row.status, row.error = status.value, error
        self._leave_convoys([row])

    def _leave_convoys(self, rows: Sequence[Delivery]) -> None:
        # Those that were enqueued with an unsorted one counted on its being sorted.
        left = {r.convoy: r.channel for r in rows if r.convoy and r.track != positions.HELD}
        for led in True, False:
            self._pass_on(
                {n | 1: c for n, c in left.items() if order_groups.leads(n) == led}, led=led
            )

    def revive(
        self, like: Delivery, ids: Sequence[int], digest: UUID | None, now: datetime
    ) -> None:
        """Make dead rows due, with their attempts back and with no expiry that has passed."""
        afresh = dict.fromkeys(["error", "finished_at", "interrupted_at"])
        columns = {**_AGAIN, **afresh, "attempts": 0, "digest_id": digest, "next_attempt_at": now}
        if like.order_key:
            columns |= _joining(like.channel, like.order_key, like.priority or 0)
        self.db.update(DELIVERY, ids, columns)
        self.db.update(DELIVERY, ids, {"expires_at": None}, ("expires_at <= %s", [adapt(now)]))
        self.db.notify(DELIVERY)

    def forget_reports(self, ids: Sequence[int]) -> None:
        self.db.update(DELIVERY, ids, DROPPED_REPLY)

    def name_sender(self, ids: Sequence[int], sender: UUID) -> None:
        self.db.update(DELIVERY, ids, {"sender": sender})

    def remove_address(self, id_: int, columns: Mapping[str, str | None]) -> None:
        """Write a mail's payload and outcome without an address that it was copied to."""
        self.db.update(DELIVERY, [id_], columns)

    def erase(self, rows: Sequence[Delivery]) -> int:
        """Delete them, finished or not. Their keys are new again."""
        count = self.db.delete(DELIVERY, [row.pk for row in rows])
        self._leave_convoys(rows)
        return count

    def delete(self, ids: Sequence[int]) -> int:
        """Delete finished deliveries, and leave a hash of each one's key."""
        hash_delivery_keys(self.db, ids)
        return self.db.delete(DELIVERY, ids)


def _new(content: Mapping[str, Any], due_at: datetime, buffer: Buffer | None) -> dict[str, Any]:
    # A claim is what ends an expired row, so it comes due no later than that.
    due_at = min(due_at, content["expires_at"] or due_at)
    columns = {**content, **_PENDING, "next_attempt_at": due_at}
    return columns | _first_place(columns, buffer)


def _first_place(new: Mapping[str, Any], buffer: Buffer | None) -> dict[str, int]:
    if new["order_key"] is None:
        is_asleep = new["fairness_key"] and new["next_attempt_at"] > new["created_at"]
        track = positions.of(new["priority"], new["fairness_key"])
        return {"track": positions.ASLEEP if is_asleep else track}
    place = _joining(new["channel"], new["order_key"], new["priority"])
    if buffer:
        # It commits together with the one ahead of it, whose end will therefore see it.
        if place["convoy"] in buffer.convoys:
            place["track"] = positions.HELD
        buffer.convoys.add(place["convoy"])
    return place


def _joining(channel: str, order_key: str, priority: int) -> dict[str, int]:
    convoy = order_groups.of(channel, order_key)
    return {"convoy": convoy, "track": positions.unsorted(priority, convoy)}


def _credential(claim: ClaimedDelivery) -> Statement:
    given = [claim.claimed_by, adapt(claim.claimed_at), claim.claim_count]
    return "claimed_by = %s AND claimed_at = %s AND claim_count = %s", given


def _ended(status: str, error: str | None, now: datetime) -> dict[str, Any]:
    waiting = {"next_attempt_at": None, "convoy": None}
    return {"status": str(status), "error": error, "finished_at": now, **waiting}
