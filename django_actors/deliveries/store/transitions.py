"""The changes that move a stored delivery from one status or queue position to the next.

A delivery is a row of the outbox. A claim reserves the row for one worker until an expiry, the
row's channel (a named function) sends it, and an ack stores the outcome. A digest is several
deliveries that are sent as one.

A method that takes ids or `Delivery` objects expects the caller to have locked those rows.

A method that takes `ClaimedDelivery` records needs no lock. It names the claim's credential
(`claimed_by`, `claimed_at` and `claim_count`) in its WHERE clause, so it changes nothing once the
claim has been acked or taken over. The records of one call must all have the same credential.

An order group is the unfinished deliveries with one channel and order key. Only its head may be
sent, and the rest are followers. The column `convoy` holds the group's number, and whether the row
is the head (`order_groups`). The column `track` is the row's queue position (`positions`): ready,
delayed (perhaps not due yet), blocked (behind a head) or new (its order key is not checked yet).
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django_actors.db import Database
from django_actors.db.statements import SQL, Statement, adapt, by_id_cases
from django_actors.db.tables import DELIVERY
from django_actors.deliveries.store import order_groups, positions
from django_actors.deliveries.store.queues import IN_FLIGHT, PENDING
from django_actors.models.deliveries import Delivery
from django_actors.models.key_hash import hash_delivery_keys
from django_actors.records import ClaimedDelivery, DeliveryStatus

Records = Sequence[ClaimedDelivery]

#: How a pending delivery's `error` starts if a worker gave the delivery back, because the worker
#: could not load its code or start its child process. The cause follows.
CANNOT_RUN = "Waiting for a worker that can run it: "
#: A claim removes that error, which says nothing about the worker that now has the delivery.
_ERROR_UNLESS_CANNOT_RUN = SQL(
    f"CASE WHEN SUBSTR(error, 1, {len(CANNOT_RUN)}) = '{CANNOT_RUN}' THEN NULL ELSE error END"
)

#: The most rows that get a value of their own in one UPDATE. Each row is tested against each id.
_MAX_CASES = 100
#: An UPDATE of results ends with the result that reaches this many characters.
_MAX_RESULT_CHARACTERS = 256 * 1024

# Sets of column assignments that several UPDATEs share. `lost_claims` counts the claims in a row
# that expired with no ack. `unsent_claims` counts the claims that were given back before the
# channel was called, by which a cancel can tell that nothing was ever sent.
_REQUEUE = {"status": PENDING, "track": positions.READY_OR_DELAYED}
_CLEAR_CLAIM = {"claimed_by": None, "claimed_at": None, "claim_expires_at": None}
_END_CLAIM = {**_CLEAR_CLAIM, "lost_claims": 0}
# The claim is copied before it is cleared, since on MySQL an assignment sees the earlier ones.
_RECORD_ACK = {"attempted_by": SQL("claimed_by"), "attempted_at": SQL("claimed_at"), **_END_CLAIM}
_RECORD_ATTEMPT = {**_RECORD_ACK, "attempts": SQL("attempts + 1")}
_GIVE_BACK = {**_CLEAR_CLAIM, "unsent_claims": SQL("unsent_claims + 1")}


class LockedClaim(NamedTuple):
    """What an ack needs to know of a delivery that may have changed since it was claimed."""

    #: True if the delivery has a `reply_to` actor operation, which is told when the delivery ends.
    owes_report: bool
    #: True if the delivery was cancelled with `interrupt=True` while it was in flight.
    is_interrupted: bool


class DeliveryStore:
    """The UPDATEs and DELETEs of deliveries on one database."""

    def __init__(self, db: Database) -> None:
        self.db = db

    # Queue positions and order groups

    def make_ready(self, position_by_id: Mapping[int, int]) -> None:
        """Move delayed rows to their ready positions."""
        pairs = [*position_by_id.items()]
        for start in range(0, len(pairs), _MAX_CASES):
            part = dict(pairs[start : start + _MAX_CASES])
            self.db.update(DELIVERY, [*part], {"track": by_id_cases(part)})

    def promote(self, ids: Sequence[int]) -> None:
        """Make each row the head of its order group. It must be the first of a headless group."""
        columns = {"convoy": order_groups.AS_HEAD, "track": positions.READY_OR_DELAYED}
        self.db.update(DELIVERY, ids, columns)

    def block(self, ids: Sequence[int]) -> None:
        """Make rows wait behind the heads of their groups. The caller has locked the heads too."""
        columns = {"convoy": order_groups.AS_FOLLOWER, "track": positions.BLOCKED}
        self.db.update(DELIVERY, ids, columns)

    def touch_heads(self, ids: Sequence[int]) -> None:
        """On Galera, touch the head rows, so that a concurrent ack conflicts with this transaction.

        Galera is a cluster of MySQL or MariaDB nodes, and to touch a row is to write it. An ack on
        another node does not see this node's locks, and would miss the rows that are being blocked
        behind its head. On other databases this sends no statement.
        """
        self.db.touch_locked_rows(DELIVERY, ids)

    def _promote_next(self, channel_by_group: Mapping[int, str], *, head_left: bool) -> None:
        """See that each of these order groups, which has just lost a row, gets a head.

        If the row was the head, the first follower is promoted here, unless it is locked: an ack
        must not wait. In every other case a group that has followers gets a pending promotion,
        a stored note that leaves the decision to a later claim.
        """
        fronts = order_groups.fronts(self.db, channel_by_group)
        group_by_follower = {front.follower: n for n, front in fronts.items() if front.follower}
        promoted = order_groups.lock_followers(self.db, [*group_by_follower]) if head_left else []
        self.promote(promoted)
        left_over = [group_by_follower[id_] for id_ in group_by_follower.keys() - set(promoted)]
        order_groups.add_pending_promotions(self.db, {n: channel_by_group[n] for n in left_over})
        if group_by_follower:
            self.db.notify(DELIVERY)

    def _leave_order_groups(self, rows: Sequence[Delivery]) -> None:
        """Keep the order groups going after these rows were stopped or deleted with no ack.

        Nothing waits for a blocked row. But rows can wait for a new row that is not yet a head,
        since a `bulk()` block, which batches enqueues, inserts a group's later rows as blocked.
        """
        lost_head, lost_new_row = dict[int, str](), dict[int, str]()
        for row in rows:
            if row.convoy and row.track != positions.BLOCKED:
                groups = lost_head if order_groups.is_head(row.convoy) else lost_new_row
                groups[order_groups.number_in(row.convoy)] = row.channel
        self._promote_next(lost_head, head_left=True)
        self._promote_next(lost_new_row, head_left=False)

    # Taking a claim

    def record_lost_claim(self, id_: int, failures: str) -> None:
        """Count an expired claim that is about to be taken over, and store the failure list."""
        columns = {"lost_claims": SQL("lost_claims + 1"), "failures": failures}
        self.db.update(DELIVERY, [id_], columns)

    def claim(
        self, ids: Sequence[int], node_id: str, at: datetime, until: datetime, digest: UUID | None
    ) -> None:
        """Put rows in flight under a new credential. Claims select the rows of a digest that has an
        id by that id, so no row joins it later.
        """
        columns = {
            "claimed_by": node_id,
            "claimed_at": at,
            "claim_count": SQL("claim_count + 1"),
            "status": IN_FLIGHT,
            "claim_expires_at": until,
            "digest_id": digest,
            "error": _ERROR_UNLESS_CANNOT_RUN,
        }
        self.db.update(DELIVERY, ids, columns)

    # Under a claim. A method that returns a number returns how many rows still had the claim.

    def lock_claimed(self, records: Records, *, wait: bool) -> dict[int, LockedClaim]:
        """Lock the rows that still have this claim. Without `wait`, skip rows that are locked."""
        ids, columns = [record.id for record in records], "id, reply_id, interrupted_at"
        rows = self.db.lock(DELIVERY, ids, columns, _has_credential(records[0]), wait=wait)
        return {
            id_: LockedClaim(reply_id is not None, interrupted_at is not None)
            for id_, reply_id, interrupted_at in rows
        }

    def probe_claimed(self, records: Records) -> dict[int, Any]:
        """Return the payloads, by id, of the rows that still have this claim and are not locked.

        An erasure waits only a second for a claimed row's send to start. So a send that starts
        later uses this to check that its rows have not been erased. Call it in a transaction of its
        own, because it may mark that transaction for rollback.
        """
        db, locked = self.db, self.lock_claimed(records, wait=False)
        payloads = dict(Delivery.objects.on(db).filter(pk__in=locked).values_list("pk", "payload"))
        if db.is_multi_primary:
            # On a Galera cluster, only a committed write conflicts with an `outbox.erase` that runs
            # on another node.
            db.touch_locked_rows(DELIVERY, [*locked])
        else:
            # The locks have served their purpose. A commit might wait for a standby server, and the
            # caller must start its send soon after this check.
            db.roll_back()
        return payloads

    def extend(self, records: Records, until: datetime) -> int:
        """Move the claim's expiry."""
        return self._update_claimed(records, {"claim_expires_at": until})

    def save_progress(
        self, record: ClaimedDelivery, progress: str | None, claim_until: datetime | None
    ) -> int:
        """Store the JSON text that later attempts receive. Extend a claim that would end sooner."""
        columns: dict[str, Any] = {"progress": progress}
        if claim_until:
            later = "CASE WHEN claim_expires_at < %s THEN %s ELSE claim_expires_at END"
            columns["claim_expires_at"] = SQL(later, adapt(claim_until), adapt(claim_until))
        return self._update_claimed([record], columns)

    def record_time_out(self, records: Records, now: datetime) -> int:
        """Note, for operators, that the send has passed its time-out and is still running."""
        return self._update_claimed(records, {"timed_out_at": now})

    def release(self, records: Records) -> int:
        """Give back rows that were never handed to their channel. This counts no attempt."""
        return self._update_claimed(records, {"status": PENDING, **_GIVE_BACK})

    def snooze(self, records: Records, until: datetime) -> int:
        """Make rows due later, and count no attempt."""
        return self._update_claimed(records, {**_REQUEUE, "next_attempt_at": until, **_RECORD_ACK})

    def put_off_unsent(self, records: Records, until: datetime, reason: str | None) -> int:
        """Make rows due later that were never handed to their channel. A reason becomes `error`."""
        columns = {**_REQUEUE, "next_attempt_at": until, **_GIVE_BACK}
        return self._update_claimed(records, columns | ({"error": reason} if reason else {}))

    def record_crash(self, records: Records, error: str | None, failures: str | None) -> int:
        """Count a lost claim for rows whose child process died, and make them pending again."""
        crash = {"error": error, "failures": failures, "lost_claims": SQL("lost_claims + 1")}
        return self._update_claimed(records, {"status": PENDING, **crash, **_CLEAR_CLAIM})

    def postpone(
        self, records: Records, error: str | None, failures: str | None, until: datetime
    ) -> int:
        """Count a failed attempt, and make the rows due again at `until`."""
        failure = {"error": error, "failures": failures, "next_attempt_at": until}
        return self._update_claimed(records, {**_REQUEUE, **failure, **_RECORD_ATTEMPT})

    def finish(
        self,
        records: Records,
        status: str,
        error: str | None,
        results: Mapping[int, str],
        failures: str | None,
        now: datetime,
        result_fields_set: str | None,
    ) -> int:
        """Count the attempt, end the rows, and promote the next delivery of each order key.

        `results` has the JSON text of each row that has a result, by primary key.
        """
        columns = {**_ended(status, error, now), **_RECORD_ATTEMPT}
        if result_fields_set:
            columns["result_fields_set"] = result_fields_set
        if failures:
            columns["failures"] = failures
        count = 0
        for part in _split_by_results(records, results):
            columns["result"] = _result_of_each(self.db, part, results)
            count += self._update_claimed(part, columns)
        channel_by_group = {
            order_groups.number_of(record.channel, record.order_key): record.channel
            for record in records
            if record.order_key
        }
        self._promote_next(channel_by_group, head_left=True)
        return count

    def _update_claimed(self, records: Records, columns: dict[str, Any]) -> int:
        ids = [record.id for record in records]
        return self.db.update(DELIVERY, ids, columns, where=_has_credential(records[0]))

    # The claims of a worker process that has ended

    def lock_claims_of(self, worker_name: str) -> Sequence[tuple[Any, ...]]:
        """Lock the free rows that the process had claimed. Return `id, channel, lost_claims`.

        A process may have claimed under several names, which all start with `worker_name`.
        """
        # Every row in flight has a `next_attempt_at`. The test lets the partial index be used.
        rows = Delivery.objects.on(self.db).filter(status=IN_FLIGHT, next_attempt_at__isnull=False)
        ids = list(rows.filter(claimed_by__startswith=worker_name).values_list("pk", flat=True))
        is_still_theirs = f"SUBSTR(claimed_by, 1, {len(worker_name):d}) = %s", [worker_name]
        return self.db.lock(DELIVERY, ids, "id, channel, lost_claims", is_still_theirs, wait=False)

    def hand_back(self, ids: Sequence[int]) -> None:
        """Make rows pending whose sends were cut short. This counts no attempt and no crash."""
        self.db.update(DELIVERY, ids, {"status": PENDING, **_CLEAR_CLAIM})

    def expire_claims(self, ids: Sequence[int], now: datetime) -> None:
        self.db.update(DELIVERY, ids, {"claim_expires_at": now})

    # Changes that need no claim

    def end_snooze(self, records: Records, now: datetime) -> None:
        """For `testing.drain`: make snoozed rows due, unless they were claimed again since."""
        for record in records:
            unchanged = "status = 'pending' AND claim_count = %s", [record.claim_count]
            self.db.update(DELIVERY, [record.id], {"next_attempt_at": now}, where=unchanged)

    def interrupt(self, row: Delivery, now: datetime) -> None:
        """Ask a running send to stop. A repeated request keeps the time of the first."""
        self.db.update(DELIVERY, [row.pk], {"interrupted_at": row.interrupted_at or now})

    def stop(self, row: Delivery, status: DeliveryStatus, error: str, now: datetime) -> None:
        """End a delivery with no further attempt. It also sets `row.status` and `row.error`."""
        self.db.update(DELIVERY, [row.pk], {**_ended(status, error, now), **_END_CLAIM})
        row.status, row.error = status.value, error
        self._leave_order_groups([row])

    def lock_dead(self, ids: Sequence[int]) -> list[int]:
        """Lock the rows that are still dead, waiting if need be, and return their ids."""
        return [id_ for (id_,) in self.db.lock(DELIVERY, ids, "id", ("status = 'dead'", ()))]

    def revive(self, row: Delivery, ids: Sequence[int], digest: UUID | None, now: datetime) -> None:
        """Make dead rows due, with no attempts counted. An `expires_at` that has passed is dropped.

        `ids` has the primary key of `row`, or the primary keys of its digest's dead rows. A row
        with an order key joins its order group again as a new row.
        """
        cleared = dict.fromkeys(["error", "finished_at", "interrupted_at"])
        columns = {**_REQUEUE, **cleared, "attempts": 0, "digest_id": digest}
        columns["next_attempt_at"] = now
        if row.order_key:
            group = order_groups.number_of(row.channel, row.order_key)
            columns |= {"convoy": group, "track": positions.new_position(row.priority, group)}
        self.db.update(DELIVERY, ids, columns)
        self.db.update(DELIVERY, ids, {"expires_at": None}, ("expires_at <= %s", [adapt(now)]))
        self.db.notify(DELIVERY)

    def erase(self, rows: Sequence[Delivery]) -> int:
        """Delete deliveries, finished or not. Their idempotency keys can then be used again."""
        count = self.db.delete(DELIVERY, [row.pk for row in rows])
        self._leave_order_groups(rows)
        return count

    def delete(self, ids: Sequence[int]) -> int:
        """Delete old finished rows. A hash of each idempotency key stays, to refuse a resend."""
        hash_delivery_keys(self.db, ids)
        return self.db.delete(DELIVERY, ids)


def _split_by_results(records: Records, results: Mapping[int, str]) -> Iterator[Records]:
    """Split the records into parts whose results fit in one statement."""
    start = count = characters = 0
    for end, record in enumerate(records, start=1):
        if result := results.get(record.id):
            count, characters = count + 1, characters + len(result)
        if count == _MAX_CASES or characters >= _MAX_RESULT_CHARACTERS or end == len(records):
            yield records[start:end]
            start, count, characters = end, 0, 0


def _result_of_each(db: Database, records: Records, results: Mapping[int, str]) -> SQL | str | None:
    """Return the value for the column `result` in an UPDATE of these rows."""
    if len(records) == 1:
        return results.get(records[0].id)
    given = {record.id: results[record.id] for record in records if record.id in results}
    return db.text_by_id(given) if given else None


def _has_credential(record: ClaimedDelivery) -> Statement:
    """Return the condition that a row is still under the record's claim."""
    credential = [record.claimed_by, adapt(record.claimed_at), record.claim_count]
    return "claimed_by = %s AND claimed_at = %s AND claim_count = %s", credential


def _ended(status: str, error: str | None, now: datetime) -> dict[str, Any]:
    """Return the columns of a delivery that has ended, and so left its queue and order group."""
    return {
        "status": str(status),
        "error": error,
        "finished_at": now,
        "next_attempt_at": None,
        "convoy": None,
    }
