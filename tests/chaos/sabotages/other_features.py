"""Sabotages of schedules, carried context, live queries, stored data and a worker's resources.

Each function is a deliberate bug that the named check of the chaos run must catch. The package's
`__init__.py` explains sabotages, and `hooks.py` has the decorators.
"""

import logging
import random
import threading
from contextlib import aclosing, nullcontext
from datetime import timedelta

from django.db import connections

from tests.chaos import config
from tests.chaos.sabotages.hooks import (
    DELIVERY,
    INSTANCE,
    MESSAGE,
    after_statements,
    caught_by,
    on_signal,
    replace_method,
    rewrite_statements,
    stored_rows,
)

#: Matches the UPDATE that moves a schedule on, after an occurrence has been enqueued.
_ADVANCING_SCHEDULE = r"UPDATE django_actors_schedule .*last_run_at = %s"


# Schedules, carried context and live queries


@caught_by("each occurrence is enqueued once", messages=150)
def occurrence_enqueued_twice():
    """Leave a schedule due after some of its occurrences have been enqueued."""

    @rewrite_statements
    def keep_the_due_time(statement):
        if statement.matches(_ADVANCING_SCHEDULE) and random.random() < 0.5:
            return statement.replace("next_run_at = %s", "next_run_at = next_run_at")
        return None


@caught_by("each occurrence is enqueued once", messages=150)
def occurrence_dropped():
    """Move a schedule on by two occurrences each time."""

    @after_statements(_ADVANCING_SCHEDULE)
    def skip_an_occurrence(statement):
        due_at = stored_rows("Schedule").get().next_run_at + timedelta(
            seconds=config.SCHEDULE_INTERVAL
        )
        return stored_rows("Schedule").update(next_run_at=due_at)


@caught_by("work finds what its sender carried", messages=150)
def carried_value_stays():
    """Restore the first carried value that a process sees for all of its later work."""
    from tests.chaos.carried_context import carrier

    first = []

    @replace_method(type(carrier), "restore")
    def restore_the_first(note_effect, restore, self, value):
        if value and not first:
            first.append(value)
        if not first:
            return nullcontext()
        if value != first[0]:
            note_effect()
        return restore(self, first[0])


@caught_by("work stays in its trace", messages=150)
def trace_dropped():
    """Store messages without their sender's trace."""

    @rewrite_statements
    def drop_the_trace(statement):
        has_trace = statement.row_for(MESSAGE).get("trace")
        return statement.with_values(trace=None) if has_trace else None


@caught_by("watchers follow what committed", messages=150)
def watcher_goes_back():
    """Show a watcher its first result again after each later result."""
    from tests.chaos.bank import Account

    @replace_method(type(Account.ref("any").progress), "watch")
    async def repeat_the_first(note_effect, watch, handle):
        async with aclosing(watch(handle)) as results:
            yield (first := await anext(results))
            async for result in results:
                note_effect()
                yield first
                yield result


# Secrets, erasure and expiry


@caught_by("secrets always open", messages=150)
def secret_spoiled_by_renewal():
    """Change a secret's text when it is re-encrypted."""
    from cryptography.fernet import MultiFernet

    @replace_method(MultiFernet, "rotate")
    def change_the_text(note_effect, rotate, keys, token):
        spoiled = keys.encrypt(keys.decrypt(token).replace(b"sesame", b"barley"))
        note_effect()
        return spoiled


@caught_by("no secret is in plain text", messages=150)
def secret_logged():
    """Log each secret as it is encrypted."""
    from cryptography.fernet import Fernet

    @replace_method(Fernet, "encrypt")
    def log_the_text(note_effect, encrypt, key, data):
        logging.getLogger("django_actors").warning("Encrypting %s", data)
        note_effect()
        return encrypt(key, data)


@caught_by("the old key can be retired", messages=150)
def messages_not_renewed():
    """Overlook the arguments of messages in the search for secrets to re-encrypt."""

    @rewrite_statements
    def skip_the_arguments(statement):
        return statement.replace(r"\barguments LIKE %s", "1 = 0")


@caught_by("the forgotten leave no trace", messages=150)
def purge_keeps_remembered_arguments():
    """Leave the arguments that a purged actor sent in its receivers' remembered keys."""

    @rewrite_statements
    def keep_the_remembered_keys(statement):
        unchanged = "SET remembered_keys = remembered_keys WHERE"
        return statement.replace("SET remembered_keys = %s WHERE", unchanged)


@caught_by("what is erased is never sent", messages=150)
def purge_keeps_deliveries():
    """Keep the deliveries that a purged actor has enqueued."""

    @rewrite_statements
    def spare_the_deliveries(statement):
        if statement.matches(rf"DELETE .*\b{DELIVERY} .*WHERE "):
            return statement.restricted_to("SUBSTR(recipient, 1, 6) <> 'purged'")
        return None


@caught_by("only the idle expire", messages=150)
def expiry_takes_the_waiting():
    """Expire actors by their age alone, even if they wait for a reminder or a report."""

    @rewrite_statements
    def find_no_waiting_work(statement):
        if statement.matches(rf"FROM {INSTANCE} WHERE .*NOT EXISTS.*updated_at"):
            return statement.replace(r"(?<= U0 WHERE )", "1 = 0 AND ")
        return None


# The steady worker's resources


@caught_by("steady worker stays flat", messages=3000, only_in=config.STEADY_WORKER)
def memory_leak():
    """Keep 100 kB for each message that the worker finishes."""
    from django_actors.signals import message_finished

    leaked = []

    @on_signal(message_finished)
    def keep_memory():
        leaked.append(b"x" * 100_000)


@caught_by("steady worker stays flat", only_in=config.STEADY_WORKER)
def connection_leak():
    """Leave a connection open for each of the first twelve messages that the worker finishes."""
    from django_actors.signals import message_finished

    leaked, lock = [], threading.Lock()

    @on_signal(message_finished)
    def open_a_connection():
        with lock:
            if len(leaked) < 12:
                leaked.append(connections.create_connection("default"))
                leaked[-1].ensure_connection()
