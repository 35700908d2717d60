"""The statements with which erasure and the maintenance jobs change deliveries and rate limits.

`erasure/` and `operating/` call these functions. None of them runs during an enqueue, a claim or an
ack. Unless its docstring says otherwise, a function that writes needs a transaction that has locked
the rows.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime

from django_actors.db import Database
from django_actors.db.statements import Rows, adapt
from django_actors.db.tables import DELIVERY, DROPPED_REPLY, GATE
from django_actors.models import Delivery


def oldest_finished_deliveries(db: Database, status: str, cutoff: datetime, limit: int) -> Rows:
    """Return `(id, finished_at)` for the oldest deliveries that had finished by `cutoff`."""
    # With the ORM's plain LIMIT and old statistics, PostgreSQL would sort all matching rows.
    return db.rows(
        f"SELECT id, finished_at FROM {DELIVERY} WHERE status = %s AND finished_at <= %s "
        f"ORDER BY finished_at {db.limit_clause(limit)}",
        [str(status), adapt(cutoff)],
    )


def rewrite_delivery(db: Database, id_: int, texts: Mapping[str, str | None]) -> None:
    """Replace the stored text of some columns, to re-encrypt or to remove an email address."""
    db.update(DELIVERY, [id_], texts)


def drop_reply_to(db: Database, ids: Sequence[int]) -> None:
    """Stop deliveries from sending a report when they end. Their `reply_to` actor is destroyed."""
    db.update(DELIVERY, ids, DROPPED_REPLY)


def reschedule_delivery(db: Database, row: Delivery, due_at: datetime, now: datetime) -> None:
    """Correct a wait that a wrong clock dated: it now starts at `now`, and ends at `due_at`."""
    start_column = "attempted_at" if row.attempted_at else "created_at"
    db.update(DELIVERY, [row.pk], {"next_attempt_at": due_at, start_column: now})


def shorten_claim(db: Database, id_: int, expires_at: datetime) -> None:
    """Correct a claim's expiry that a wrong clock dated. The claim's holder can still ack."""
    db.update(DELIVERY, [id_], {"claim_expires_at": expires_at})


def delete_unused_rate_limit_rows(db: Database, ids: Sequence[int], cutoff: int) -> int:
    """Lock and delete those `Gate` rows whose last send began before `cutoff`. Return how many.

    `cutoff` is in nanoseconds since 1970. A row that another transaction has locked is skipped.
    """
    locked = db.lock(GATE, ids, "id", ("last_start < %s", [cutoff]), wait=False)
    return db.delete(GATE, [id_ for (id_,) in locked])
