"""Decide which deliveries (rows of the outbox) go into a digest. `deliveries.claim` calls this.

A digest is the deliveries with one channel, recipient and digest key, sent in one call. It is due
as soon as one of its deliveries is. A `DigestGroup` holds the values that those rows share, and a
`Due` holds the times that decide what is due.

A claim is the transaction in which a worker reserves rows for sending. A digest's first claim seals
the digest by giving its rows a `digest_id`. A retry then sends the same rows, and later deliveries
go into another digest.
"""

from collections.abc import Sequence

from django_actors.codec import loads
from django_actors.deliveries.mail_addresses import copied_to
from django_actors.deliveries.store import claims
from django_actors.deliveries.store.claims import DigestGroup
from django_actors.deliveries.store.locked_rows import DeliveryRow, lock_rows
from django_actors.deliveries.store.queues import UNFINISHED, Due
from django_actors.registry import channels


def lock_all_or_none(
    due: Due, group: DigestGroup, ids: Sequence[int], max_size: int | None
) -> list[DeliveryRow]:
    """Lock and return all of a group's rows, or return none if any of them cannot be claimed.

    `ids` must be sorted. With one `SKIP LOCKED` statement, two claims could each get a part of the
    digest. So the lowest id is locked first, and only the claim that gets it asks for the rest.
    A row of more than `max_size` bytes is returned without its payload.
    """
    first = lock_rows(due.db, ids[:1], max_size)
    if not first:
        return []
    rows = first + lock_rows(due.db, ids[1:], max_size)
    if len(rows) < len(ids):
        return []
    # The ids were read with no lock, so another worker may since have sealed, sent or claimed a
    # row. A row that is merely not due yet still goes with its digest.
    for row in rows:
        is_in_group = claims.optional_uuid(row.digest_id) == group.digest_id
        is_claimed_elsewhere = row.claimed_by and not row.is_claimable(due)
        if not is_in_group or row.status not in UNFINISHED or is_claimed_elsewhere:
            return []
    return rows


def rows_to_send(due: Due, group: DigestGroup, rows: list[DeliveryRow]) -> list[DeliveryRow]:
    """Return the locked rows that go out as one digest now, or none if no row is due.

    On a mail channel, a new digest holds only the mails with the same `cc` and `bcc` as its first
    due mail. Otherwise a person who is copied on one mail would read the other mails too.
    """
    first_due = next((row for row in rows if row.is_claimable(due)), None)
    if first_due is None:
        return []
    is_mail = first_due.channel in channels and channels[first_due.channel].sends_mail
    # A sealed digest was already split by `cc` and `bcc`, and a retry must send the same rows.
    if group.digest_id or not is_mail:
        return rows
    copies = copied_to(loads(first_due.payload))
    return [row for row in rows if copied_to(loads(row.payload)) == copies]
