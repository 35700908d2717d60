"""The queries with which operators count and list deliveries. They lock and change nothing.

`operating.status` counts with these queries, `operating.search` lists with them, and
`actors_doctor` looks for stuck deliveries. Each query reads the start of an index range (see
`db.ranges`), so its cost does not grow with the table.

A delivery is a row of the outbox, and its *channel* is the named function that sends it. A *digest*
is several deliveries that are sent as one. A *claim* is a worker's reservation of a delivery, which
is *lost* if it expires before the worker has stored an outcome (an *ack*).

A *status filter* is a named set of deliveries, such as "dead" or "backlog". `status_filter` is the
only definition of each. So a count on the admin's overview, and the list that the count links to,
always mean the same rows.

An *order group* is the unfinished deliveries of one channel and order key, and the column `convoy`
holds its number, which is odd. Only the group's first row, the *head*, may be sent, and that row
stores the number minus 1. The column `track` is a pending delivery's *queue position*, which says
among other things whether the delivery is *blocked* behind a head, or is *new*, which means that no
worker has yet decided whether it is the head.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import datetime

from django_actors.db import ranges
from django_actors.db.database import Database
from django_actors.db.fields import read_time
from django_actors.db.ranges import FilteredRange, Range
from django_actors.db.tables import DELIVERY, VACANCY
from django_actors.deliveries.store import order_groups, positions
from django_actors.deliveries.store.queues import UNFINISHED, DeliveryQueue, Due
from django_actors.deliveries.store.transitions import CANNOT_RUN

#: The statuses of the filter "done": deliveries that finished, and did not die.
_DONE = "success", "suppressed"
_FINISHED = *_DONE, "dead"
#: The index of dead deliveries is partial, so a query must spell out this condition to use it.
_IS_DEAD = "status = 'dead'"

#: Numbers of deliveries, by recipient, channel and status.
RecipientCounts = dict[tuple[str, ...], int]
_RECIPIENT_COLUMNS = "recipient, channel, status"


# Status filters


def status_filter(
    name: str | None,
    due: Due,
    channel: str | None,
    all_channels: Sequence[str] = (),
    period: tuple[datetime, datetime] | None = None,
) -> list[FilteredRange]:
    """Return the index ranges that hold a status filter's deliveries, in the order of a list.

    `name` is a stored status, or one of the names below. An unknown name matches nothing.

        backlog      pending and due, or in flight with an expired claim
        not_due      pending, and due at a later time
        claimed      in flight, with a claim that has not expired
        overrunning  claimed, and still running after its time-out
        retrying     unfinished, after a failed attempt or a lost claim
        put_off      not due, because an attempt failed or the channel snoozed the delivery
        cannot_run   pending, because the last worker to claim the delivery could not run it
        held         blocked behind an earlier delivery with the same order key
        done         sent or suppressed

    `due` has the times that decide what is due. Without a `channel`, a stored status and "done"
    cover every channel, and the other filters cover `all_channels`. With a `period`, only
    deliveries that finished in the period match, and `name` may be None for any status.
    """
    if period:
        in_period = finished_between(name, *period)
        finished = [replace(rows, order="finished_at DESC") for rows in in_period]
    elif name == "done":
        finished = [_finished(status) for status in _DONE]
    elif name in _FINISHED:
        finished = [replace(_finished(name), order="finished_at DESC, id DESC")]
    elif name in UNFINISHED:
        return [FilteredRange(_unfinished(name, channel))]
    else:
        channels = [channel] if channel else all_channels
        return [rows for each in channels for rows in _waiting_filters(each, due).get(name, ())]
    return [FilteredRange(rows).requiring("channel", channel) for rows in finished]


def _waiting_filters(channel: str, due: Due) -> dict[str | None, list[FilteredRange]]:
    """Return the status filters that divide one channel's unfinished deliveries, by name."""
    queues = _queues(channel)
    backlog = [due.due_rows(queue, status) for queue in queues for status in UNFINISHED]
    not_due = [due.not_due_rows(queue, "pending") for queue in queues]
    claimed = [due.not_due_rows(queue, "in_flight") for queue in queues]
    # A send that kills its worker is never acked, so it counts as a lost claim and no attempt.
    has_failed = "attempts > 0 OR lost_claims > 0"
    # A snooze does not count as an attempt, but it does set `attempted_at`.
    was_attempted = "attempts > 0 OR attempted_at IS NOT NULL"
    cannot_run = f"SUBSTR(COALESCE(error, ''), 1, {len(CANNOT_RUN)}) = %s"
    is_put_off = f"({was_attempted}) AND NOT ({cannot_run})"
    pending = [due.due_rows(queue, "pending") for queue in queues] + not_due
    return {
        "backlog": [FilteredRange(rows) for rows in backlog],
        "not_due": [FilteredRange(rows) for rows in not_due],
        "claimed": [FilteredRange(rows) for rows in claimed],
        "overrunning": [FilteredRange(rows, "timed_out_at >= claimed_at") for rows in claimed],
        "retrying": [FilteredRange(rows, has_failed) for rows in backlog + not_due + claimed],
        "put_off": [FilteredRange(rows, is_put_off, (CANNOT_RUN,)) for rows in not_due],
        "cannot_run": [FilteredRange(rows, cannot_run, (CANNOT_RUN,)) for rows in pending],
        "held": [FilteredRange(_blocked(due.db, channel))],
    }


def _queues(channel: str) -> tuple[DeliveryQueue, DeliveryQueue]:
    """Return a channel's queue of single deliveries, and its queue of deliveries for digests."""
    return DeliveryQueue(channel, digested=False), DeliveryQueue(channel, digested=True)


def _unfinished(status: str, channel: str | None) -> Range:
    """Return the deliveries with an unfinished status, by queue and then first due first."""
    # The index is partial: it leaves out the rows whose `next_attempt_at` is NULL.
    order, where = "digested, next_attempt_at, id", "status = %s AND next_attempt_at IS NOT NULL"
    if channel is None:
        return Range(DELIVERY, f"channel, {order}", where, (status,))
    return Range(DELIVERY, order, f"{where} AND channel = %s", (status, channel))


def _blocked(db: Database, channel: str) -> Range:
    queue = DeliveryQueue(channel, digested=False)
    return positions.index_range(db, queue, positions.BLOCKED, positions.BLOCKED)


def _finished(status: str) -> Range:
    """Return the deliveries with a finished status, the last to finish first."""
    return Range(DELIVERY, "finished_at DESC", "status = %s AND finished_at IS NOT NULL", (status,))


def finished_between(name: str | None, start: datetime, end: datetime) -> list[Range]:
    """Return the deliveries that finished from `start` until just before `end`, oldest first.

    `name` is a stored status, "done", or None for any status. There is one range for each status.
    """
    statuses = _DONE if name == "done" else [name] if name else _FINISHED
    where = "status = %s AND finished_at >= %s AND finished_at < %s"
    return [Range(DELIVERY, "finished_at", where, (status, start, end)) for status in statuses]


def dead_since(start: datetime) -> Range:
    return _finished("dead").narrowed("finished_at >= %s", start)


def dead_on_channel(db: Database, channel: str, recipient: str | None = None) -> Range:
    """Return a channel's dead deliveries, sorted by recipient, or only those of one recipient."""
    source = db.by_index(DELIVERY, "actors_delivery_dead")
    rows = Range(source, "recipient, id", f"{_IS_DEAD} AND channel = %s", (channel,))
    return replace(rows.narrowed("recipient = %s", recipient), order="id") if recipient else rows


# Channels


def channels_with_unfinished_deliveries(db: Database, known: Collection[str]) -> list[str]:
    """Return the `known` channels, and any other channel that has unfinished deliveries."""
    by_channel = [replace(_unfinished(status, None), order="channel") for status in UNFINISHED]
    return ranges.stored_names(db, by_channel, known)


def count_dead_by_channel(db: Database, cap: int) -> dict[str, int]:
    """Count each channel's dead deliveries, up to `cap` for each channel."""
    source = db.by_index(DELIVERY, "actors_delivery_dead")
    return ranges.count_each_name(db, Range(source, "channel", _IS_DEAD), cap)


def count_pending_for_digests(db: Database, channel: str, cap: int) -> int:
    """Count a channel's pending deliveries that have a digest key, up to `cap`."""
    [(count,)] = db.rows(*DeliveryQueue(channel, digested=True).rows("pending").count(cap))
    return int(count)


def sample_isolated_by(db: Database, channel: str, limit: int) -> set[str | None]:
    """Return the values of `isolated_by` in the first pending deliveries of a channel's queues.

    A value is a hash of the row's tenant, followed by the names of some *carriers*: the project's
    classes that make that tenant the current one during the send. `actors_doctor` checks that this
    process has those carriers.
    """
    queries = [queue.rows("pending").select("isolated_by", limit) for queue in _queues(channel)]
    return {value for query in queries for (value,) in db.rows(*query)}


def count_sendable_by_fairness_key(
    db: Database, channel: str, now: datetime, limit: int
) -> tuple[Counter[str], bool]:
    """Count the sends that are due and not blocked, and so wait only for the channel's limits.

    The counts are by fairness key, the label (such as a customer's id) to which `rate_per_key`
    applies. A digest counts as one send. Also return whether the channel may have more sends than
    were read.

    The first `limit` rows of two indexes are read. Blocked deliveries can fill the start of the
    index by due time, and deliveries that are not due can fill the start of the index by position.
    """
    columns = "id, recipient, digest_key, fairness_key, track, next_attempt_at"
    pages = []
    for queue in _queues(channel):
        by_due_time = Due(db, now).due_rows(queue, "pending")
        by_position = positions.index_range(db, queue, positions.FIRST, positions.DELAYED)
        pages.append(db.rows(*by_due_time.select(columns, limit)))
        pages.append(db.rows(*by_position.select_in_index_order(db, columns, limit)))
    fairness_key_of_send = {
        (recipient, digest_key) if digest_key else id_: fairness_key
        for page in pages
        for id_, recipient, digest_key, fairness_key, position, due_at in page
        if positions.is_ready_or_delayed(position) and read_time(due_at) <= now
    }
    return Counter(fairness_key_of_send.values()), any(len(page) == limit for page in pages)


# Recipients. A Django task is stored as a delivery, whose channel is the task's queue and whose
# recipient is the dotted path of its function.


def count_dead_by_recipient(db: Database, channel: str, cap: int) -> dict[str, int]:
    """Count each recipient's dead deliveries on a channel, up to `cap` for each recipient.

    The cost grows with the number of recipients, so use this only for a task queue's channel.
    """
    by_recipient = replace(dead_on_channel(db, channel), order="recipient")
    return ranges.count_each_name(db, by_recipient, cap)


def sample_unfinished(db: Database, channel: str, status: str, limit: int) -> RecipientCounts:
    """Count the first `limit` single deliveries of a channel that have an unfinished status."""
    rows = DeliveryQueue(channel, digested=False).rows(status)
    return ranges.count_by(db, rows, _RECIPIENT_COLUMNS, limit)


def sample_successes(db: Database, limit: int) -> RecipientCounts:
    """Count the latest `limit` successful deliveries, on all channels together."""
    return ranges.count_by(db, _finished("success"), _RECIPIENT_COLUMNS, limit)


def sample_recipient(db: Database, recipient: str, limit: int) -> RecipientCounts:
    """Count the newest `limit` deliveries to one recipient."""
    # These bounds match one recipient. With "=", a planner may read the whole table in id order.
    where = "recipient >= %s AND recipient < %s"
    source = db.by_index(DELIVERY, "actors_delivery_recipient")
    rows = Range(source, "recipient DESC, id DESC", where, (recipient, f"{recipient}\x01"))
    return ranges.count_by(db, rows, _RECIPIENT_COLUMNS, limit)


def ids_by_recipient(name: str, due: Due, channel: str, cap: int) -> dict[str, list[int]]:
    """Return the ids of a status filter's deliveries on one channel, grouped by recipient.

    The first `cap` rows of each of the filter's ranges are examined, as for the filter's count.
    """
    found: dict[str, list[int]] = {}
    for rows in status_filter(name, due, channel):
        for id_, recipient, matches in rows.read(due.db, ["id", "recipient"], cap):
            if matches:
                found.setdefault(recipient, []).append(id_)
    return found


def recipients_under(db: Database, packages: Iterable[str], known: Collection[str]) -> list[str]:
    """Return the `known` recipients, and any other that is a dotted path in one of the packages."""
    rows = Range(db.by_index(DELIVERY, "actors_delivery_recipient"), "recipient", "1 = 1")
    # "/" is the character after ".", so these bounds enclose all that starts with "package.".
    return ranges.stored_names(db, [rows], known, [(f"{name}.", f"{name}/") for name in packages])


# Order groups


def count_blocked_by_order_group(
    db: Database, channels: Iterable[str], cap: int
) -> dict[str, dict[int, int]]:
    """Count the first `cap` blocked deliveries of each channel, by their order group's number."""
    queries = {
        channel: _blocked(db, channel).select_in_index_order(db, "convoy, id", cap)
        for channel in channels
    }
    return {
        channel: {int(group): tally.rows for group, tally in groups.items() if group}
        for channel, groups in ranges.tallies(db, queries, "convoy").items()
    }


def first_id_if_stalled(db: Database, channel: str, group: int, cap: int) -> int | None:
    """Return the id of an order group's first delivery if the group is stalled, and else None.

    A group is stalled if it has no head, and nothing will make a worker choose a head: the group
    has neither a new delivery nor a pending promotion (a `Vacancy` row, which asks for a new head).
    At most `cap` new deliveries are read. If the channel has that many, an unread one may belong to
    this group, so the answer is None.

    Everything is read in one statement, because a worker may be changing the group meanwhile.
    """
    # The head stores `group - 1`, and so sorts first. Group numbers are odd, so no other group
    # stores either of the two numbers in this range.
    numbers = order_groups.stored_by_head(group), group
    source = db.by_index(DELIVERY, "actors_delivery_convoy")
    members = Range(source, "convoy, id", "convoy BETWEEN %s AND %s", numbers)
    queue = DeliveryQueue(channel, digested=False)
    new_rows = positions.index_range(db, queue, positions.FIRST_NEW, positions.LAST)
    new, params = new_rows.select_in_index_order(db, "convoy", cap)
    queries = {
        "first_number": members.select("convoy"),
        "first_id": members.select("id"),
        "new_in_channel": (f"SELECT COUNT(*) FROM ({new}) capped", params),
        "promotion": (f"SELECT id FROM {VACANCY} WHERE convoy = {group:d} LIMIT 1", ()),
        "new_in_group": (f"SELECT COUNT(*) FROM ({new}) capped WHERE convoy = {group:d}", params),
    }
    found = ranges.values(db, queries)
    has_no_head = found["first_number"] == group
    may_get_head = found["new_in_group"] or found["promotion"] or found["new_in_channel"] >= cap
    return found["first_id"] if has_no_head and not may_get_head else None
