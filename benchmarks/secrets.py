"""How re-encryption grows: the time and memory for N rows, and for ten times as many.

python -m benchmarks.secrets --database postgres
"""

import argparse
import gc
import os
import time
import tracemalloc
from io import StringIO
from urllib.parse import urlsplit
from uuid import uuid4

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection

from tests.harness import databases, environment

APPS = ["django_actors", "tests.secrets"]
COMMAND = "actors_migrate", "--reencrypt"


def fill(count):
    """So many instances, messages and deliveries each, under a key that is no longer the first."""
    from tests.secrets.actors import Safe, log_in
    from tests.secrets.rows import LOGIN, NEW, OLD, SECRET

    call_command("flush", interactive=False, verbosity=0)
    settings.DJANGO_ACTORS["ENCRYPTION_KEYS"] = [OLD]
    for number in range(count):
        Safe.ref(number).put.using(idempotency_key="k")(SECRET)
        log_in.enqueue(payload=LOGIN)
    settings.DJANGO_ACTORS["ENCRYPTION_KEYS"] = [NEW, OLD]
    if connection.vendor == "postgresql":
        # As autovacuum would have, long before.
        with connection.cursor() as cursor:
            cursor.execute("ANALYZE")


def run(count, *, traced):
    """The command's seconds on fresh rows or, if `traced`, its peak in bytes."""
    fill(count)
    gc.collect()
    out = StringIO()
    if traced:
        tracemalloc.start()
    began = time.perf_counter()
    call_command(*COMMAND, stdout=out)
    seconds = time.perf_counter() - began
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if out.getvalue().count(f" {count:,} ") != 3:
        raise SystemExit(f"It did not handle {count:,} rows of each table: {out.getvalue()}")
    return peak if traced else seconds


def compare(count):
    # Imports and caches would otherwise count against the smaller run.
    run(10, traced=False)
    seconds = []
    for each in count, 10 * count:
        # Apart, since tracing slows Python several times over.
        seconds.append(run(each, traced=False))
        peak = run(each, traced=True)
        print(
            f"re-encryption{3 * each:>9,} rows{seconds[-1]:8.2f} s{peak / 1024:8,.0f} KiB at peak"
        )
    print(f"re-encryption of ten times the rows took {seconds[1] / seconds[0]:.1f} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["sqlite", *databases.SERVERS], default="sqlite")
    parser.add_argument("--rows", type=int, default=1000, metavar="N", help="of each table")
    options = parser.parse_args()
    if options.rows < 1:
        parser.error("N must be at least 1.")
    with databases.provide(options.database) as provided:
        url = provided
        if options.database in databases.SERVERS:
            # A server that the environment names may hold real data.
            url = urlsplit(url)._replace(path=f"/bench_actors_{uuid4().hex[:8]}").geturl()
        name = environment.database(url)["NAME"]
        os.environ.update(
            environment.for_child(
                url, database={"TEST": {"NAME": name}}, settings={"INSTALLED_APPS": APPS}
            )
        )
        django.setup()
        connection.creation.create_test_db(verbosity=0)
        try:
            compare(options.rows)
        finally:
            connection.creation.destroy_test_db(name, verbosity=0)


if __name__ == "__main__":
    main()
