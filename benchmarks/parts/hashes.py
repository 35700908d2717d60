"""What ten million hashes of pruned keys cost: in bytes, and in the time of a keyed send."""

import random
import time
from datetime import timedelta
from statistics import median
from uuid import uuid4

from django.db import connection

from benchmarks import tables
from benchmarks.app.actors import Counter
from benchmarks.figures import Figure
from benchmarks.stage import expect
from django_actors import outbox
from django_actors.db import database
from django_actors.models.key_hash import KeyHash
from django_actors.operating.prune import expired_rows

LIMIT = 1.05
ACTORS = 10
#: The actors that the stored hashes are spread over.
TARGETS = 100_000
ROWS_IN_A_FILL = 500_000

TABLE = KeyHash._meta.db_table
SPARE = f"{TABLE}_spare"
_SQL = {
    "postgresql": {
        "copy": f"CREATE TABLE {SPARE} (LIKE {TABLE} INCLUDING ALL)",
        "uuid": "md5(({})::text)::uuid",
        "time": "t.finished_at + n * INTERVAL '1 second'",
        "bytes": f"SELECT pg_total_relation_size('{TABLE}')",
    },
    "mysql": {
        "copy": f"CREATE TABLE {SPARE} LIKE {TABLE}",
        # MariaDB refuses a UUID unless it has valid bits for its version and variant.
        "uuid": "INSERT(INSERT(MD5({}), 13, 1, '5'), 17, 1, '8')",
        "time": "t.finished_at + INTERVAL n SECOND",
        "bytes": "SELECT data_length + index_length FROM information_schema.tables "
        f"WHERE table_schema = DATABASE() AND table_name = '{TABLE}'",
    },
}


def _counter():
    return Counter.ref(f"a{random.randrange(ACTORS)}")


SENDS = {
    "a call": lambda key: _counter().touch.using(idempotency_key=key)(),
    "an enqueue": lambda key: Counter.ref("idle").touch.using(idempotency_key=key).enqueue(),
    "a delivery": lambda key: outbox.enqueue("nothing", payload={"n": 0}, idempotency_key=key),
}


def _fill(count):
    """Copy a hash that pruning has left, with digests in random order as real ones are."""
    sql = _SQL[connection.vendor]
    SENDS["a call"]("pattern")
    for group in expired_rows(database(), older_than=timedelta()):
        sum(group.delete())
    pattern = KeyHash.objects.get().pk
    columns = [sql["uuid"].format("n"), sql["uuid"].format(f"n % {TARGETS}"), sql["time"]]
    for start in range(1, count, ROWS_IN_A_FILL):
        numbers = tables.series(start, min(start + ROWS_IN_A_FILL, count) - 1)
        tables.sql(
            f"INSERT INTO {TABLE} (digest, target, finished_at) SELECT {', '.join(columns)} "
            f"FROM {numbers} s, {TABLE} t WHERE t.id = {pattern}"
        )
    expect("Hashes", KeyHash.objects.count(), count)
    tables.analyze([TABLE], vacuum=True)
    if connection.vendor == "postgresql":
        # Or the fill's writes would be flushed during the measurement.
        tables.sql("CHECKPOINT")


def _swap():
    """Exchange the full table and the empty one."""
    for old, new in (TABLE, f"{TABLE}_old"), (SPARE, TABLE), (f"{TABLE}_old", SPARE):
        tables.sql(f"ALTER TABLE {old} RENAME TO {new}")


def _seconds(send, count):
    for _ in range(count):
        key, began = str(uuid4()), time.perf_counter()
        send(key)
        yield time.perf_counter() - began


def _slowdown(stage, send):
    """Return how many times as long a send takes with the full table as with the empty one.

    The two tables take turns, because a machine's speed drifts within seconds.
    """
    # Until each actor remembers all the keys that it can, calls get slower by themselves.
    list(_seconds(send, 100 * ACTORS))
    full, empty = [], []
    for _ in range(stage.sized(20, least=2)):
        for times in full, empty:
            times.extend(_seconds(send, 50))
            _swap()
    return median(full) / median(empty)


def hashes(stage):
    count, sql = stage.sized(10_000_000, least=1000), _SQL[connection.vendor]
    tables.empty(tables.OURS)
    _fill(count)
    [(size,)] = tables.sql(sql["bytes"])
    tables.sql(sql["copy"])
    figures = [
        Figure(
            f"{name} with a key, with {count:,} hashes against none",
            "x",
            at_most=LIMIT,
            values=[_slowdown(stage, send) for _ in range(stage.repeats)],
        )
        for name, send in SENDS.items()
    ]
    tables.sql(f"DROP TABLE {SPARE}")
    tables.empty(tables.OURS)
    return [*figures, Figure("one hash, with its indexes", "bytes", values=[int(size) / count])]
