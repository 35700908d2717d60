"""The statements that the chaos run's parent process sends while the faults go on."""

import sqlite3
import time
from contextlib import closing, suppress

from django.db import Error, connection

from django_actors.models import Delivery, Message
from tests.chaos.message_scenarios import CRON_OPERATION

_QUERY_RETRIES = 100
_WRITE_LOCK_TRIES = 300

#: For each vendor: the SQL to list the other connections to the run's database, and to end one.
_CONNECTION_SQL = {
    "postgresql": (
        (
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
            "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        ),
        "SELECT pg_terminate_backend(%s)",
    ),
    "mysql": (
        (
            "SELECT id FROM information_schema.processlist "
            "WHERE db = DATABASE() AND id <> CONNECTION_ID()"
        ),
        "KILL CONNECTION %s",
    ),
}


def cut_half_of_the_connections(random):
    """End half of the other connections to the database, and return how many were ended."""
    list_sql, end_sql = _CONNECTION_SQL[connection.vendor]
    ended = 0
    with connection.cursor() as cursor:
        cursor.execute(list_sql)
        ids = [id_ for (id_,) in cursor.fetchall()]
        for id_ in random.sample(ids, (len(ids) + 1) // 2):
            # The connection may have closed since it was listed.
            with suppress(Error):
                cursor.execute(end_sql, [id_])
                ended += 1
    connection.close()
    return ended


def is_write_lock_held():
    """Return whether the database is SQLite, and a process keeps its write lock for a while."""
    if connection.vendor != "sqlite":
        return False
    with closing(sqlite3.connect(connection.settings_dict["NAME"], timeout=0)) as database:
        for _ in range(_WRITE_LOCK_TRIES):
            with suppress(sqlite3.OperationalError):
                database.execute("BEGIN IMMEDIATE")
                return False
            time.sleep(0.001)
    return True


def retrying(query):
    """Return `query()`, trying again after errors: a cluster refuses queries while it regroups."""
    for _ in range(_QUERY_RETRIES):
        try:
            return query()
        except Error:
            connection.close()
            time.sleep(0.1)
    return query()


def unfinished():
    """Return the number of messages and deliveries that the workers have yet to finish."""

    def count():
        # One statement reads both tables, because work passes from each table to the other.
        with connection.cursor() as cursor:
            cursor.execute(
                f"SELECT (SELECT COUNT(*) FROM {Message._meta.db_table} "
                f"WHERE status IN ('pending', 'scheduled') AND operation <> '{CRON_OPERATION}') + "
                f"(SELECT COUNT(*) FROM {Delivery._meta.db_table} "
                "WHERE status IN ('pending', 'in_flight'))"
            )
            return cursor.fetchone()[0]

    return retrying(count)
