"""The statements with which erasure and the maintenance jobs change deliveries and rate limits.

A delivery is a row of the outbox, and erasure is the removal of a person's or an actor's data.
`erasure/` and `operating/` call these functions. None of them runs as part of enqueuing or sending.
Unless its docstring says otherwise, a function that writes needs a transaction that has locked the
rows.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime

from django_actors.db import Database
from django_actors.db.statements import Rows, adapt
from django_actors.db.tables import DELIVERY, DROPPED_REPLY, GATE
from django_actors.models import Delivery


def oldest_finished_deliveries(db: Database, status: str, cutoff: datetime, limit: int) -> Rows:
    """Return `(id, finished_at)` for the oldest deliveries that had finished by `cutoff`."""
    # With a plain LIMIT and old statistics, PostgreSQL would sort all matching rows. There,
    # `limit_clause` writes `LIMIT (SELECT n)`, which hides the number from the planner, so that it
    # reads the index in order and stops early. On other databases it is a plain LIMIT.
    return db.rows(
        f"SELECT id, finished_at FROM {DELIVERY} WHERE status = %s AND finished_at <= %s "
        f"ORDER BY finished_at {db.limit_clause(limit)}",
        [str(status), adapt(cutoff)],
    )


def rewrite_delivery(db: Database, id_: int, texts: Mapping[str, str | None]) -> None:
    """Replace the stored text of some columns, to re-encrypt or to remove an email address."""
    db.update(DELIVERY, [id_], texts)


def drop_reply_to(db: Database, ids: Sequence[int]) -> None:
    """Clear `reply_to`, the actor to tell when a delivery ends, because that actor is destroyed."""
    db.update(DELIVERY, ids, DROPPED_REPLY)


def reschedule_delivery(db: Database, row: Delivery, due_at: datetime, now: datetime) -> None:
    """Correct the due time of a pending delivery that was stored while the clock was ahead.

    The row is waiting out a retry's backoff or a snooze, counted from `attempted_at`, or else its
    `run_after`, counted from `created_at`. That start is in the future too, so it becomes `now`.
    """
    start_column = "attempted_at" if row.attempted_at else "created_at"
    db.update(DELIVERY, [row.pk], {"next_attempt_at": due_at, start_column: now})


def shorten_claim(db: Database, id_: int, expires_at: datetime) -> None:
    """Move up the expiry of a claim that was stored while the clock was ahead.

    A claim is a worker's reservation of a delivery. The worker can still store its send's outcome.
    """
    db.update(DELIVERY, [id_], {"claim_expires_at": expires_at})


def delete_unused_rate_limit_rows(db: Database, ids: Sequence[int], cutoff: int) -> int:
    """Lock and delete the given rows whose last send began before `cutoff`. Return how many.

    A rate-limit row (model `Gate`) records how much of a rate has been used. `cutoff` is in
    nanoseconds since 1970. A row that another transaction has locked is skipped.
    """
    locked = db.lock(GATE, ids, "id", ("last_start < %s", [cutoff]), wait=False)
    return db.delete(GATE, [id_ for (id_,) in locked])
