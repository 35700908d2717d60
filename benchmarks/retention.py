"""Measure the time and memory of each maintenance job, for N rows and for ten times as many.

python -m benchmarks.retention --database postgres
"""

import argparse
import gc
import os
import secrets
import threading
import time
import tracemalloc
from contextlib import contextmanager
from urllib.parse import urlsplit

import django
from django.core.management import call_command
from django.db import connection

from tests.harness import databases, environment

APPS = ["django_actors", "tests.testapp", "tests.lifecycle", "tests.forgetting", "tests.secrets"]
CALL_EVERY = 0.02


@contextmanager
def bystander():
    """Keep calling an unrelated actor during the block. Yield a list of each call's seconds."""
    from tests.forgetting.actors import Desk

    waits, done = [], threading.Event()

    def call():
        while not (waits and done.wait(CALL_EVERY)):
            began = time.perf_counter()
            Desk.ref("bystander").file("")
            waits.append(time.perf_counter() - began)
        connection.close()

    thread = threading.Thread(target=call)
    thread.start()
    while not waits and thread.is_alive():
        time.sleep(CALL_EVERY)
    # The first call had to connect.
    waits[0] = 0
    try:
        yield waits
    finally:
        done.set()
        thread.join()


def prepare(chore, count):
    call_command("flush", interactive=False, verbosity=0)
    chore.fill(count)
    gc.collect()


def timed(chore, count):
    """Run a job on `count` rows. Return its seconds, and those of the slowest unrelated call."""
    prepare(chore, count)
    with bystander() as waits:
        began = time.perf_counter()
        answer = chore.run()
        seconds = time.perf_counter() - began
    if not chore.is_done(answer, count):
        raise SystemExit(f"It did not handle {count:,} rows: {answer}")
    return seconds, max(waits)


def peak_bytes(chore, count):
    """Return a job's peak memory. This is a separate run, because tracing slows Python a lot."""
    prepare(chore, count)
    tracemalloc.start()
    chore.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def compare(name, chore, scale):
    # Imports and caches would otherwise count against the smaller run.
    timed(chore, 10)
    count, times = max(1, round(chore.rows * scale)), []
    for rows in count, 10 * count:
        (seconds, wait), peak = timed(chore, rows), peak_bytes(chore, rows)
        times.append(seconds)
        print(
            f"{name:10}{rows:>10,} rows{seconds:8.3f} s{peak / 1024:8,.0f} KiB at peak; "
            f"another actor's longest call {wait * 1000:,.0f} ms"
        )
    print(f"{name:10}ten times the rows took {times[1] / times[0]:.1f} times as long", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["sqlite", *databases.SERVERS], default="sqlite")
    parser.add_argument("--only", nargs="+", metavar="CHORE")
    parser.add_argument("--scale", type=float, default=1, help="that share of every size")
    options = parser.parse_args()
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
        from benchmarks.chores import CHORES

        if unknown := set(options.only or ()) - CHORES.keys():
            parser.error(f"--only takes {', '.join(CHORES)}, not {', '.join(unknown)}.")
        connection.creation.create_test_db(verbosity=0)
        try:
            for chore in options.only or CHORES:
                compare(chore, CHORES[chore], options.scale)
        finally:
            connection.creation.destroy_test_db(name, verbosity=0)


if __name__ == "__main__":
    main()
