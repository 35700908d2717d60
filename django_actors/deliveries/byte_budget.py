"""Limit the bytes that one claim brings into memory.

A claim is the transaction in which a worker reserves deliveries (rows of the outbox) for sending. A
send is one delivery, or all the deliveries of one digest. The claim takes sends in their order, and
ends at the first that does not fit, so that a small send never overtakes a large one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from django_actors.deliveries.store.locked_rows import DeliveryRow

#: A row of up to this many bytes is always read by the statement that locks it.
_SMALL_ROW = 4096


@dataclass(slots=True)
class ByteBudget:
    """The bytes that one claim may still take."""

    #: None for no limit. The sends that are taken whatever their size can make it negative.
    bytes_left: int | None
    #: How many more sends are taken whatever their size.
    sends_owed: int
    #: The bytes of each row that was taken, by primary key.
    sizes: dict[int, int] = field(default_factory=dict)
    #: True once a send did not fit.
    is_used_up: bool = False

    def rows_worth_locking(self, mean_size: int, wanted: int) -> int:
        """Return how many of `wanted` rows are likely to fit, plus one that shows the budget's end.

        SQLite and MySQL load a payload to measure it, so even locking a large row takes time.
        """
        if self.bytes_left is None or not mean_size:
            return wanted
        return min(wanted, max(self.sends_owed, self.bytes_left // mean_size) + 1)

    def share_of_each(self, row_count: int) -> int | None:
        """Return the size up to which each of this many rows is read as it is locked."""
        if self.bytes_left is None:
            return None
        return max(_SMALL_ROW, self.bytes_left // max(1, row_count))

    def check(self, send: Sequence[DeliveryRow]) -> bool:
        """Return True if the send fits. Otherwise set `is_used_up`, and return False."""
        if send and self.bytes_left is not None and not self.sends_owed:
            self.is_used_up = sum(row.size for row in send) > self.bytes_left
        return not self.is_used_up

    def take(self, send: Sequence[DeliveryRow]) -> None:
        """Count a send that the claim has taken."""
        self.sends_owed = max(0, self.sends_owed - 1)
        for row in send:
            self.sizes[row.id] = row.size
            if self.bytes_left is not None:
                self.bytes_left -= row.size
