"""How pruning and migrating grow: the time and memory for N rows, and for ten times as many.

python -m benchmarks.retention --database postgres
"""

import argparse
import gc
import os
import secrets
import time
import tracemalloc
from io import StringIO
from urllib.parse import urlsplit

import django
from django.core.management import call_command
from django.db import connection

from tests.harness import databases, environment

FILL_CHUNK = 5000
APPS = ["django_actors", "tests.testapp", "tests.lifecycle"]


def fill_for_pruning(count):
    from tests.lifecycle.rows import finished_messages

    for start in range(0, count, FILL_CHUNK):
        finished_messages(min(FILL_CHUNK, count - start), days_ago=31)


def fill_for_migrating(count):
    from tests.lifecycle.rows import old_profiles

    for start in range(0, count, FILL_CHUNK):
        old_profiles(range(start, min(count, start + FILL_CHUNK)))


def run(command, fill, count, *, traced):
    """The command's seconds on `count` fresh rows or, if `traced`, its peak in bytes."""
    call_command("flush", interactive=False, verbosity=0)
    fill(count)
    if connection.vendor == "postgresql":
        # As autovacuum would have, long before. With no statistics, each batch sorts all the rest.
        with connection.cursor() as cursor:
            cursor.execute("ANALYZE")
    gc.collect()
    out = StringIO()
    if traced:
        tracemalloc.start()
    began = time.perf_counter()
    call_command(command, stdout=out)
    seconds = time.perf_counter() - began
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if f" {count:,} " not in out.getvalue():
        raise SystemExit(f"{command} did not handle {count:,} rows: {out.getvalue()}")
    return peak if traced else seconds


def compare(command, fill, count):
    # Imports and caches would otherwise count against the smaller run.
    run(command, fill, 10, traced=False)
    seconds = []
    for rows in count, 10 * count:
        # Apart, since tracing slows Python several times over.
        seconds.append(run(command, fill, rows, traced=False))
        peak = run(command, fill, rows, traced=True)
        print(f"{command:15}{rows:>9,} rows{seconds[-1]:8.2f} s{peak / 1024:8,.0f} KiB at peak")
    print(f"{command:15}ten times the rows took {seconds[1] / seconds[0]:.1f} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["sqlite", *databases.SERVERS], default="sqlite")
    parser.add_argument("--prune-rows", type=int, default=5000, metavar="N")
    parser.add_argument("--migrate-rows", type=int, default=1000, metavar="N")
    options = parser.parse_args()
    if min(options.prune_rows, options.migrate_rows) < 1:
        parser.error("N must be at least 1.")
    with databases.provide(options.database) as provided:
        url = provided
        if options.database in databases.SERVERS:
            # A server that the environment names may hold real data.
            url = urlsplit(url)._replace(path=f"/bench_actors_{secrets.token_hex(4)}").geturl()
        name = environment.database(url)["NAME"]
        os.environ.update(
            environment.for_child(
                url, database={"TEST": {"NAME": name}}, settings={"INSTALLED_APPS": APPS}
            )
        )
        django.setup()
        connection.creation.create_test_db(verbosity=0)
        try:
            compare("actors_prune", fill_for_pruning, options.prune_rows)
            compare("actors_migrate", fill_for_migrating, options.migrate_rows)
        finally:
            connection.creation.destroy_test_db(name, verbosity=0)


if __name__ == "__main__":
    main()
