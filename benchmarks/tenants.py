"""One worker on 16 PostgreSQL databases: the pace of 15 while one is down or hangs.

python -m benchmarks.tenants
"""

import argparse
import os
import time
from contextlib import ExitStack, contextmanager, nullcontext
from statistics import median

import django
from django.core.management import call_command
from django.db import connections

from benchmarks import processes
from tests.harness import environment
from tests.harness.children import Spawner
from tests.harness.concurrency import eventually
from tests.harness.postgres import PostgresServer
from tests.harness.proxy import Proxy
from tests.harness.server import HOST

TROUBLED, OTHERS = "troubled", [f"tenant{number}" for number in range(15)]
APPS = ["django_actors", "tests.testapp", "tests.several"]


@contextmanager
def hanging(proxy):
    proxy.freeze()
    yield
    proxy.thaw()


def enqueue(alias, count):
    from django_actors import bulk, on_database
    from tests.several.actors import Tenant

    with on_database(alias), bulk():
        for number in range(count):
            Tenant.ref(f"{time.monotonic()} {number}").note.enqueue()


def is_drained(alias):
    from django_actors.models import Message

    return not Message.objects.using(alias).filter(status="pending").exists()


def drain(count, sample):
    """Messages a second, over the others together."""
    began = time.perf_counter()
    for alias in OTHERS:
        enqueue(alias, count)
    for alias in OTHERS:
        eventually(lambda alias=alias: sample() and is_drained(alias), 300)
    return count * len(OTHERS) / (time.perf_counter() - began)


def measure(worker, proxy, options):
    seen = []

    def sample():
        seen.append(processes.open_connections(worker))
        return True

    worker.wait_for_output("started")
    time.sleep(3)
    sample()
    troubles = {"well": nullcontext, "down": proxy.refusing, "hanging": lambda: hanging(proxy)}
    rates, resumed = {name: [] for name in troubles}, {name: [] for name in troubles}
    drain(options.messages, sample)
    for _ in range(options.repeats):
        for name, trouble in troubles.items():
            with trouble():
                enqueue(TROUBLED, 1)
                rates[name].append(drain(options.messages, sample))
            began = time.perf_counter()
            eventually(lambda: is_drained(TROUBLED), 120)
            resumed[name].append(time.perf_counter() - began)
    for name in troubles:
        rate, share = median(rates[name]), median(rates[name]) / median(rates["well"])
        print(f"{name:8}{rate:8,.0f} a second{share:6.2f}; back within {max(resumed[name]):.2f} s")
    print(f"connections: {seen[0]} when idle, and at most {max(seen)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=150, help="for each database")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        server = stack.enter_context(PostgresServer(durable=True, options={"max_connections": 400}))
        proxy = stack.enter_context(Proxy(HOST, server.port))
        usual = environment.database(server.url)
        entries = {alias: usual | {"NAME": alias} for alias in (TROUBLED, *OTHERS)}
        settings = {"INSTALLED_APPS": APPS, "ROOT_URLCONF": None}
        settings["DATABASES"] = {"default": usual, **entries}
        actors = {"DATABASES": list(entries)}
        os.environ.update(environment.for_child(server.url, actors=actors, settings=settings))
        django.setup()
        call_command("migrate", verbosity=0)
        with connections["default"].cursor() as cursor:
            for alias in entries:
                cursor.execute(f"CREATE DATABASE {alias} TEMPLATE {usual['NAME']}")
        settings["DATABASES"][TROUBLED] = entries[TROUBLED] | {"PORT": proxy.port}
        spawn = stack.enter_context(Spawner(server.url))
        measure(spawn("actors_worker", actors=actors, settings=settings), proxy, options)
        connections.close_all()


if __name__ == "__main__":
    main()
