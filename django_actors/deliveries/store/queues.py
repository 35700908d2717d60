"""Delivery queues: which of a queue's deliveries are due, and whether its channel is paused.

A delivery is a row of the outbox, and its channel is the named function that sends it. A worker
claims (reserves) a row for a limited time, during which the row is in flight. Each channel has two
queues: its single deliveries, and its digests, which are deliveries that are sent together.

A `Range` describes rows that stand side by side in an index. The ranges here walk the index
`actors_delivery_queue`, which sorts a queue by due time. So a delivery that counts as due here may
still have to wait, for an earlier delivery with its order key or for a rate limit. A worker's poll,
`deliveries.claim` and the status report all take their definition of "due" from the class `Due`.
"""

from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

from django_actors.carried import HASH_LENGTH, active_carriers
from django_actors.db import ranges
from django_actors.db.database import Database
from django_actors.db.ranges import Range
from django_actors.db.statements import SQL, Statement, adapt
from django_actors.db.tables import DELIVERY, PAUSED_CHANNEL
from django_actors.models import PausedChannel
from django_actors.records import DeliveryStatus
from django_actors.registry import Channel
from django_actors.timing import clock

PENDING, IN_FLIGHT = DeliveryStatus.PENDING.value, DeliveryStatus.IN_FLIGHT.value
#: The statuses of a delivery that has not ended.
UNFINISHED = PENDING, IN_FLIGHT
_BY_DUE_TIME = "next_attempt_at, id"
#: A poll of more queues than this first asks which of them can have any row.
_MANY_QUEUES = 16


class DeliveryQueue(NamedTuple):
    """A channel's single deliveries, or its digests."""

    channel: str
    #: True for the deliveries that have a digest key.
    digested: bool
    #: True to see only the deliveries that are past their `expires_at`. See `queues_to_expire`.
    only_expired: bool = False

    def rows(self, status: str) -> Range:
        """Return the index range of the queue's rows with an unfinished status, by due time."""
        # Every unfinished row has a `next_attempt_at`. The test lets the partial index be used.
        where = "status = %s AND channel = %s AND digested = %s AND next_attempt_at IS NOT NULL"
        return Range(DELIVERY, _BY_DUE_TIME, where, (status, self.channel, self.digested))


def queues_to_send(channels: Collection[Channel]) -> list[DeliveryQueue]:
    """Return the queues that this process can send. Digests need the channel's digest function."""
    singles = [DeliveryQueue(channel.name, False) for channel in channels]
    digests = [DeliveryQueue(channel.name, True) for channel in channels if channel.send_digest]
    return singles + digests


def queues_to_expire(channels: Collection[Channel]) -> list[DeliveryQueue]:
    """Return the digest queues that this process cannot send, but whose expired rows it ends.

    The digests themselves are left for a process that has the channel's digest function. A channel
    that `refuses_digests` accepts no digest key, and so has no such rows.
    """
    return [
        DeliveryQueue(channel.name, True, only_expired=True)
        for channel in channels
        if not (channel.send_digest or channel.refuses_digests)
    ]


class Due(NamedTuple):
    """The test of whether a delivery is due at one moment, as SQL.

    A pending delivery is due at its `next_attempt_at`. A delivery in flight is due once its claim
    has expired, since another claim may then take it over.
    """

    db: Database
    #: What `next_attempt_at` and `expires_at` are compared with: usually `clock.now()`, this
    #: process's estimate of the database's time.
    now: datetime
    #: What a claim's expiry is compared with. Hosts' clocks differ, so it should be read from the
    #: database's clock. With None, each statement reads that clock itself.
    claim_time: datetime | None = None

    def _comparison(self, status: str, operator: str) -> Statement:
        if status == PENDING:
            return f"next_attempt_at {operator} %s", [adapt(self.now)]
        if self.claim_time is None:
            return f"claim_expires_at {operator} {self.db.NOW}", []
        return f"claim_expires_at {operator} %s", [adapt(self.claim_time)]

    def due_rows(self, queue: DeliveryQueue, status: str) -> Range:
        """Return the index range of the queue's rows that have this status and are due."""
        condition, params = self._comparison(status, "<=")
        rows = queue.rows(status).narrowed(condition, *params)
        return rows.narrowed("expires_at <= %s", self.now) if queue.only_expired else rows

    def not_due_rows(self, queue: DeliveryQueue, status: str) -> Range:
        """Return the index range of the queue's rows that have this status and are not due."""
        condition, params = self._comparison(status, ">")
        return queue.rows(status).narrowed(condition, *params)

    def host_clock_condition(self) -> Statement:
        """Return a condition that leaves out rows which are due only by the database's clock.

        A delivery that was enqueued with `run_after` has a `next_attempt_at` after its
        `created_at`. The channel's function may compare that time with `timezone.now()`, and must
        find that the time has passed. A row does not wait for the host's clock if the row has no
        `run_after`, has been claimed before, or could expire meanwhile.
        """
        # This is the host's time if the host is slightly behind the database, and otherwise `now`.
        host_time = clock.due_cutoff(self.now)
        if host_time == self.now:
            return "1 = 1", ()
        waits = (
            "next_attempt_at > %s AND next_attempt_at <= %s AND next_attempt_at > created_at "
            "AND claim_count = 0 AND (expires_at IS NULL OR expires_at > %s)"
        )
        longest_wait = self.now - host_time
        return f"NOT ({waits})", [*map(adapt, (host_time, self.now, self.now + longest_wait))]

    def queues_with_due_rows(self, queues: Sequence[DeliveryQueue]) -> list[DeliveryQueue]:
        """Return the queues that have a due row and are not paused.

        This is a worker's poll. It ignores order keys and limits, so a claim may still get nothing.
        """
        if len(queues) > _MANY_QUEUES:
            queues = _without_idle_ends(self.db, queues)
        if not queues:
            return []
        if self.db.seeks_by_outer_row:
            # This database can use an index in a correlated subquery, which is planned once for all
            # queues. `column1` to `column4` are its names for the columns of the VALUES list.
            first, params = self._first_due_id(SQL("column2"), SQL("column3"), SQL("column4"))
            listed = ", ".join(f"({number:d}, %s, %s, %s)" for number in range(len(queues)))
            sql = f"SELECT ({first}) FROM (VALUES {listed}) queues ORDER BY column1"
            ids = [id_ for (id_,) in self.db.rows(sql, [*params, *chain(*queues)])]
        else:
            each = [self._first_due_id(*(SQL("%s", field) for field in queue)) for queue in queues]
            sql = f"SELECT {', '.join(first for first, _ in each)}"
            ids = [*self.db.rows(sql, [value for _, params in each for value in params])[0]]
        return [queue for queue, id_ in zip(queues, ids, strict=True) if id_ is not None]

    def _first_due_id(self, channel: SQL, digested: SQL, only_expired: SQL) -> Statement:
        """Return an expression for the id of a due row of one queue, or NULL if it is paused.

        The arguments are the fields of a `DeliveryQueue`, as SQL expressions.
        """
        has_carriers, names = carriers_condition()
        is_due_on_host, times = self.host_clock_condition()
        source = self.db.by_index(DELIVERY, "actors_delivery_queue")
        values = *channel.params, *digested.params, *only_expired.params, self.now, *names, *times

        in_queue = (
            f"channel = {channel.text} AND digested = {digested.text} "
            "AND next_attempt_at IS NOT NULL"
        )
        may_send = (
            f"(NOT {only_expired.text} OR expires_at <= %s) AND {has_carriers} AND {is_due_on_host}"
        )

        def select_first(where: str, due_params: Sequence[Any]) -> Statement:
            return Range(source, _BY_DUE_TIME, where, (*values, *due_params)).select("id")

        # A subquery and COALESCE hide conditions from PostgreSQL's planner. If it saw the status
        # "pending", it might sort the whole of the other index of such rows. If it saw that few
        # rows pass the tests which the index cannot make, it might scan the table.
        is_due, params = self._comparison(PENDING, "<=")
        pending, pending_params = select_first(
            f"status = (SELECT '{PENDING}') AND {in_queue} "
            f"AND COALESCE({may_send}, FALSE) AND {is_due}",
            params,
        )
        has_expired, params = self._comparison(IN_FLIGHT, "<=")
        in_flight, in_flight_params = select_first(
            f"status = '{IN_FLIGHT}' AND {in_queue} "
            f"AND COALESCE({may_send} AND {has_expired}, FALSE)",
            params,
        )
        sql = (
            f"CASE WHEN (SELECT id FROM {PAUSED_CHANNEL} WHERE channel = {channel.text}) IS NULL "
            f"THEN COALESCE(({pending}), ({in_flight})) END"
        )
        return sql, [*channel.params, *pending_params, *in_flight_params]


def _without_idle_ends(db: Database, queues: Sequence[DeliveryQueue]) -> list[DeliveryQueue]:
    """Leave out the queues before the first channel with an unfinished row, and after the last.

    In a quiet database that leaves few queues or none, for the price of one short statement.
    """
    source = db.by_index(DELIVERY, "actors_delivery_queue")
    ends = [
        Range(source, order, f"status = '{status}' AND next_attempt_at IS NOT NULL").select(
            "channel"
        )
        for status in UNFINISHED
        for order in ("channel", "channel DESC")
    ]
    names = [name for name in ranges.values(db, dict(enumerate(ends))).values() if name]
    return [queue for queue in queues if names and min(names) <= queue.channel <= max(names)]


def carriers_condition() -> Statement:
    """Return a condition for the rows whose isolating carriers are all set up in this process.

    A carrier is a plug-in that captures a value at the enqueue and restores it around the send. An
    isolating carrier has a value that keeps work apart, such as the tenant, so a process that lacks
    the carrier must leave the row alone. The column `isolated_by` holds a hash of those values, and
    then each such carrier's name in brackets. The condition removes the known names and requires
    that nothing is left.
    """
    names = [f"[{carrier.name}]" for carrier in active_carriers()]
    if not names:
        return "isolated_by IS NULL", names
    unknown_names = f"SUBSTR(isolated_by, {HASH_LENGTH + 1})"
    for _ in names:
        unknown_names = f"REPLACE({unknown_names}, %s, '')"
    return f"(isolated_by IS NULL OR {unknown_names} = '')", names


def pause(db: Database, channel: str, now: datetime) -> bool:
    """Mark a channel as paused. Return False if it already was."""
    return bool(db.insert(PAUSED_CHANNEL, {"channel": channel, "paused_at": now}, unique=True))


def resume(db: Database, channel: str) -> bool:
    """End a channel's pause and notify the workers. Return False if it was not paused."""
    db.notify(DELIVERY)
    ids = PausedChannel.objects.on(db).filter(channel=channel).values_list("pk", flat=True)
    return bool(db.delete(PAUSED_CHANNEL, list(ids)))
