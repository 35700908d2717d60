"""What has finished lately."""

from datetime import UTC, datetime, timedelta

from django_actors.db import Database, ranges
from django_actors.db.fields import read_time
from django_actors.db.tables import DELIVERY, MESSAGE
from django_actors.operating.status.figures import (
    CAP,
    Bucket,
    Count,
    total_of,
)
from django_actors.operating.status.stages import DONE
from django_actors.timing import clock


def throughput(
    db: Database, buckets: int = 12, width: timedelta = timedelta(minutes=5), cap: int = CAP
) -> tuple[Bucket, ...]:
    """Oldest first. Buckets start on multiples of `width`, so the last is still filling."""
    now = clock.now(db)
    last = now - (now - datetime(1970, 1, 1, tzinfo=UTC)) % width
    starts = [last - width * back for back in reversed(range(buckets))]
    series = {
        "messages": [(MESSAGE, status) for status in DONE[MESSAGE]],
        "deliveries": [(DELIVERY, status) for status in DONE[DELIVERY]],
        "dead": [(MESSAGE, "dead"), (DELIVERY, "dead")],
        "dead_messages": [(MESSAGE, "dead")],
        "dead_deliveries": [(DELIVERY, "dead")],
    }
    parts = {
        (start, kind): ranges.finished(*kind, start, start + width)
        for start in starts
        for kinds in series.values()
        for kind in kinds
    }
    queries = {(key, "count"): rows.count(cap) for key, rows in parts.items()}
    queries |= {
        (key, "reached"): rows.select("finished_at", 1, cap - 1) for key, rows in parts.items()
    }
    found = ranges.values(db, queries)

    def count(start: datetime, kind: tuple[str, str]) -> Count:
        number, reached = found[(start, kind), "count"], found[(start, kind), "reached"]
        if reached is None:
            return Count(number)
        # The rest of the bucket is taken to have gone at the pace of the part that was counted.
        counted = max(read_time(reached) - start, timedelta(seconds=1))
        return Count(number, True, number * max(0, min(width, now - start) / counted - 1))

    return tuple(
        Bucket(
            clock.for_project(start),
            clock.for_project(start + width),
            **{
                name: sum((count(start, kind) for kind in kinds), Count())
                for name, kinds in series.items()
            },
        )
        for start in starts
    )


def dead_within(db: Database, age: timedelta, cap: int = CAP) -> Count:
    """Messages and deliveries that died this recently, and have not been retried."""
    since = clock.now(db) - age
    queries = {
        table: ranges.dead(table).narrowed("finished_at >= %s", since).count(cap)
        for table in (MESSAGE, DELIVERY)
    }
    return total_of(ranges.values(db, queries).values(), cap)
