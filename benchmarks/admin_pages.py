"""How the admin's pages grow: the time of each with N messages, and with ten times as many.

python -m benchmarks.admin_pages --database postgres
"""

import argparse
import contextlib
import os
import secrets
import time

import django
from django.db import connections

from tests.harness import databases, environment

REPEATS = 7
SIZES = {"default": 1, "large": 10}
ROOT = "/admin/django_actors/"

#: For each vendor: the number {} as text, as a UUID, and as that many seconds before now.
TEXT = {"postgresql": "({})::text", "mysql": "CAST({} AS CHAR)", "sqlite": "CAST({} AS TEXT)"}
UUID = {
    "postgresql": "lpad(({})::text, 32, '0')::uuid",
    "mysql": "LPAD({}, 32, '0')",
    "sqlite": "printf('%032d', {})",
}
AGO = {
    "postgresql": "(now() AT TIME ZONE 'UTC') - ({}) * interval '1 second'",
    "mysql": "UTC_TIMESTAMP(6) - INTERVAL ({}) SECOND",
    "sqlite": "datetime('now', (-({})) || ' seconds')",
}
ANALYZE = {"postgresql": "VACUUM ANALYZE {}", "mysql": "ANALYZE TABLE {}"}

PAGES = {
    "overview": "overview/",
    "messages": "message/",
    "messages, last page": "message/?p=20",
    "dead messages": "message/?status=dead",
    "pending messages": "message/?status=pending",
    "a type's backlog": "message/?actor_type=Cart&status=backlog",
    "retrying messages": "message/?status=retrying",
    "messages of a busy type": "message/?actor_type=Cart",
    "completed, of a rare type": "message/?actor_type=Rare&status=completed",
    "search: request id": f"message/?q={503:032}",
    "search: key": "message/?q=503",
    "search: busy actor": "message/?q=busy",
    "search: nothing": "message/?q=nothing",
    "search: hidden by a filter": "message/?q=busy&status=not_due",
    "a message": f"message/{503:032}/change/",
    "instances": "instance/",
    "instances of a type": "instance/?actor_type=Cart",
    "search: instance": "instance/?q=503",
    "a busy actor": "instance/actor/?type=Cart&id=busy",
    "deliveries": "delivery/",
    "dead deliveries": "delivery/?status=dead",
    "pending deliveries": "delivery/?status=pending",
    "retrying deliveries": "delivery/?status=retrying",
    "held deliveries": "delivery/?status=held",
    "deliveries of a rare channel": "delivery/?channel=email",
    "search: busy recipient": "delivery/?q=busy",
    "search: sending request": f"delivery/?q={503:032}",
    "a delivery": f"delivery/{10**9 + 503:032}/change/",
}


def fill(connection, count):
    """Messages over the last day, with a delivery for every four and an actor for every ten.

    A tenth of the work is pending and a fiftieth dead. A third is for one actor or recipient.
    """
    text, uuid, ago = (forms[connection.vendor].format for forms in (TEXT, UUID, AGO))
    when = ago(f"({count} - n) * {86400 / count}")
    who = f"CASE WHEN n % 3 = 0 THEN 'busy' ELSE {text(f'n % {count // 10}')} END"
    kind = "CASE WHEN n < 20 THEN 'Rare' WHEN n % 4 = 0 THEN 'Journal' ELSE 'Cart' END"

    def status(done):
        return f"CASE WHEN n % 10 = 1 THEN 'pending' WHEN n % 50 = 2 THEN 'dead' ELSE '{done}' END"

    def if_pending(value, otherwise="NULL"):
        return f"CASE WHEN n % 10 = 1 THEN {value} ELSE {otherwise} END"

    work = {"created_at": when, "finished_at": if_pending("NULL", when)}
    work["idempotency_key"] = text("n")
    messages = {
        **work,
        "request_id": uuid("n"),
        "actor_type": kind,
        "actor_id": who,
        "operation": "'add'",
        "arguments": """'{"sku": "tea", "quantity": 1}'""",
        "is_query": "false",
        "is_call": "false",
        "origin": "'caller'",
        "status": status("completed"),
        "position": if_pending("0"),
        "ready": if_pending("1"),
        "queued_at": if_pending(when),
    }
    deliveries = {
        **work,
        "delivery_id": uuid(f"n + {10**9}"),
        "sent_by": uuid("n"),
        "channel": "CASE WHEN n < 20 THEN 'email' ELSE 'echo' END",
        "recipient": who,
        "payload": "'{}'",
        "digested": "false",
        "status": status("success"),
        "next_attempt_at": if_pending(when),
    }
    instances = {
        "actor_type": kind,
        "actor_id": text("n"),
        "state": "'{}'",
        "remembered_keys": "'[]'",
        "created_at": when,
        "updated_at": when,
    }
    insert(connection, "django_actors_message", messages, count)
    insert(connection, "django_actors_delivery", deliveries, count // 4)
    insert(connection, "django_actors_instance", instances, count // 10)


def insert(connection, table, columns, count):
    """Insert `count` rows in one statement. Each column is SQL in which `n` numbers the row."""
    digit = " UNION ALL ".join(f"SELECT {number} AS d" for number in range(10))
    places = range(len(str(count - 1)))
    total = " + ".join(f"d{place}.d * {10**place}" for place in places)
    digits = " CROSS JOIN ".join(f"({digit}) d{place}" for place in places)
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} ({', '.join(columns)}) SELECT {', '.join(columns.values())} "
            f"FROM (SELECT {total} AS n FROM {digits}) numbers WHERE n < {count} ORDER BY n"
        )
        # A server gathers statistics by itself in time. SQLite never does.
        if connection.vendor in ANALYZE:
            cursor.execute(ANALYZE[connection.vendor].format(table))


class Router:
    """Points the library at the small database or the large one."""

    alias = "default"

    def db_for_write(self, model, **hints):
        return self.alias if model._meta.app_label == "django_actors" else None


def seconds(client, path, alias):
    """Return how long one page takes to load from the database `alias`."""
    Router.alias = alias
    began = time.perf_counter()
    response = client.get(ROOT + path)
    if response.status_code != 200:
        raise SystemExit(f"{path} gave status {response.status_code}.")
    return time.perf_counter() - began


def compare(count):
    """Fill both databases, and print each page's time on each and the ratio of the times."""
    from django.contrib.auth.models import User
    from django.test import Client

    client = Client()
    client.force_login(User.objects.create_superuser("operator"))
    for alias, factor in SIZES.items():
        fill(connections[alias], factor * count)
    print(f"{'messages':30}{count:>12,}{10 * count:>12,}{'ratio':>8}")
    for name, path in PAGES.items():
        # In turns, and the best of each, so that the machine's other load favours neither.
        pairs = [[seconds(client, path, alias) for alias in SIZES] for _ in range(REPEATS)]
        small, large = map(min, zip(*pairs, strict=True))
        print(f"{name:30}{1000 * small:9.0f} ms{1000 * large:9.0f} ms{large / small:8.2f}")


@contextlib.contextmanager
def two_databases(kind):
    """Set Django up with two empty databases of this kind, and drop them afterwards."""
    with databases.provide(kind) as url, contextlib.ExitStack() as cleanup:
        given, entries = environment.database(url), {}
        for alias in SIZES:
            # A server that the environment names may hold real data.
            prefix = "bench_actors" if kind in databases.SERVERS else given["NAME"]
            name = f"{prefix}_{secrets.token_hex(4)}"
            entries[alias] = {**given, "NAME": name, "TEST": {"NAME": name}}
        settings = {"DATABASES": entries, "DATABASE_ROUTERS": [f"{__name__}.Router"]}
        os.environ.update(environment.for_child(url, settings=settings))
        django.setup()
        for alias, entry in entries.items():
            creation = connections[alias].creation
            creation.create_test_db(verbosity=0)
            cleanup.callback(creation.destroy_test_db, entry["NAME"], verbosity=0)
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["sqlite", *databases.SERVERS], default="sqlite")
    parser.add_argument("--messages", type=int, default=100_000, metavar="N")
    options = parser.parse_args()
    if not 10_000 <= options.messages <= 1_000_000:
        parser.error("N must be from 10,000 to 1,000,000.")
    with two_databases(options.database):
        compare(options.messages)


if __name__ == "__main__":
    main()
