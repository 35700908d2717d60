"""Make deliveries (rows of the outbox) with an order key ready to be claimed, one at a time.

A claim is the transaction in which a worker reserves rows for sending, and it calls this module
before it looks for rows. An ack is the transaction that stores a send's outcome. A row's `position`
is the indexed number that sorts its queue, and says whether the row is ready, delayed, blocked or
new (`store.positions`).

The unfinished deliveries with one channel and order key are an order group, known here
by a number. Only the first, the group's head, may be claimed. The rest are followers, and are
blocked until the head's ack promotes the next one to head. To tell whether its row is the first, an
enqueue would have to lock the group's head. That would stall the head's ack for as long as the
caller's transaction lasts. So the row is inserted as "new", and a claim later promotes or blocks
it. That claim holds the channel lock, a row that only one claim can lock (`store.rate_limits`), so
no two claims do this work at once.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from django_actors.db import Database
from django_actors.deliveries.store import claims, order_groups, positions
from django_actors.deliveries.store.queues import PENDING, DeliveryQueue
from django_actors.deliveries.store.transitions import DeliveryStore

#: How many new rows, or pending promotions, one statement reads.
_PAGE_SIZE = 250
#: How many pages of new rows one claim handles.
_MAX_PAGES = 4
#: If one order group fills a whole page and the channel has other work, only this many of the
#: page's rows are handled.
_ROWS_WHILE_BUSY = 20


def order_new_rows(db: Database, queue: DeliveryQueue, *, is_channel_idle: bool) -> bool:
    """Promote or block some of a queue's new rows. Return True if another claim should follow.

    Blocking the many followers of one head speeds up no send. So if one group fills a page and the
    channel is busy, only a few of its rows are blocked, and that page is no reason for another
    claim.
    """
    from_position, has_more = positions.FIRST_NEW, False
    for _ in range(_MAX_PAGES):
        page = claims.new_rows(db, queue, from_position, _PAGE_SIZE)
        is_full = len(page) == _PAGE_SIZE
        can_wait = not is_channel_idle and is_full and page[0].order_group == page[-1].order_group
        ids_by_group = defaultdict(list)
        for row in page[:_ROWS_WHILE_BUSY] if can_wait else page:
            ids_by_group[row.order_group].append(row.id)
        made_progress = bool(_put_in_order(db, ids_by_group))
        if not is_full:
            break
        has_more = has_more or (made_progress and not can_wait)
        # A group's new rows of one priority share a position. So the next page skips the rest of
        # the last group, and a long group delays no other.
        from_position = page[-1].position + 1
    return has_more


def carry_out_promotions(db: Database, channel: str) -> None:
    """Give a head to the groups that an ack or a cancel may have left without one.

    They do so if the next row is locked, since neither may wait. Each such group has a pending
    promotion: a note (model `Vacancy`) that stays until this succeeds.
    """
    group_by_id = order_groups.pending_promotions(db, channel, _PAGE_SIZE)
    in_order = _put_in_order(db, {group: [] for group in group_by_id.values()})
    done = [id_ for id_, group in group_by_id.items() if group in in_order]
    order_groups.delete_pending_promotions(db, done)


def _put_in_order(db: Database, new_ids_by_group: Mapping[int, Sequence[int]]) -> set[int]:
    """Make each group's first row its head, and block the given new rows behind that head.

    Return the groups for which all of that was done. Locked rows are left for a later claim.
    """
    # A front is the ids of a group's head and first follower. Either may be None. A new row counts
    # as a follower. The fronts are read with no lock, and `lock_members` skips locked rows.
    fronts = order_groups.fronts(db, new_ids_by_group)
    ids = {id_ for some in (*new_ids_by_group.values(), *fronts.values()) for id_ in some if id_}
    head_statuses, locked_followers = order_groups.lock_members(db, [*ids])
    to_promote, to_block, in_order = list[int](), list[int](), set[int]()
    for group, (head, first_follower) in fronts.items():
        # Rows are blocked only under the head's lock. Otherwise the head's ack could miss them,
        # and would then promote none of them.
        if head and head not in head_statuses:
            continue
        # A follower is older than the head if an operator retried it, or if it committed late.
        if first_follower and (head is None or first_follower < head):
            # A head that is being sent keeps its place, or two of the group could be sent at once.
            is_head_in_flight = head and head_statuses[head] != PENDING
            if first_follower not in locked_followers or is_head_in_flight:
                continue
            locked_followers.remove(first_follower)
            to_promote.append(first_follower)
            if head:
                to_block.append(head)
        new_ids = new_ids_by_group[group]
        to_block += locked_followers.intersection(new_ids)
        if all(id_ in locked_followers or id_ == first_follower for id_ in new_ids):
            in_order.add(group)
    store = DeliveryStore(db)
    # On a Galera cluster, this makes a head's ack on another node conflict with this transaction.
    store.touch_heads([*head_statuses])
    store.block(to_block)
    store.promote(to_promote)
    return in_order
