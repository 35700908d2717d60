"""Sabotages of actors and their messages.

Each function is a deliberate bug that the named check of the chaos run must catch. The package's
`__init__.py` explains sabotages, and `hooks.py` has the decorators.
"""

import random
import re

from tests.chaos import config
from tests.chaos.sabotages.hooks import (
    INSTANCE,
    MESSAGE,
    Statement,
    after_statements,
    caught_by,
    replace_method,
    rewrite_statements,
    stored_rows,
)


@caught_by("each message committed once", messages=3000, needs_server=True)
def no_row_lock():
    """Run turns without the actor's row lock, and even if a worker has a start marker on it."""

    @rewrite_statements
    def drop_the_lock(statement):
        if statement.matches(rf"\bstate\b.* FROM {INSTANCE} .* FOR UPDATE SKIP LOCKED"):
            unlocked = statement.replace(" FOR UPDATE SKIP LOCKED", "")
            return unlocked.replace("started_by IS NULL", "1 = 1") or unlocked
        return None


@caught_by("each message committed once", messages=150)
def key_ignored():
    """Treat a message that a caller sends again with the same idempotency key as a new message."""
    from tests.chaos.bank import Account

    @replace_method(type(Account.ref("any").adjust), "using")
    def drop_a_used_key(note_effect, using, handle, **options):
        key = options.get("idempotency_key")
        if (
            key
            and stored_rows("Message", actor_type=config.ACCOUNT_TYPE, idempotency_key=key).exists()
        ):
            del options["idempotency_key"]
            note_effect()
        return using(handle, **options)


@caught_by("money is conserved")
def enqueue_lost():
    """Lose a quarter of the messages that credit a payee."""

    @rewrite_statements
    def skip_the_insert(statement):
        is_credit = statement.row_for(MESSAGE).get("operation") == "receive"
        return Statement("SELECT 1", []) if is_credit and random.random() < 0.25 else None


@caught_by("messages ran in order")
def message_jumps_the_queue():
    """Store some enqueued messages at the front of their mailbox."""

    @rewrite_statements
    def take_the_first_position(statement):
        row = statement.row_for(MESSAGE)
        if row.get("operation") == "adjust" and "position" in row and random.random() < 0.25:
            return statement.with_values(position=1)
        return None


@caught_by("find by agrees with callers")
def result_not_stored():
    """Return a call's result to its caller, and store no result."""

    @rewrite_statements
    def drop_the_result(statement):
        row = statement.row_for(MESSAGE)
        if row.get("actor_type") == config.ACCOUNT_TYPE and row.get("result"):
            return statement.with_values(result=None)
        return None


@caught_by("nothing dead or unfinished")
def never_retried():
    """Allow only one attempt to the payments that fail on their first attempt."""

    @rewrite_statements
    def allow_one_attempt(statement):
        row = statement.row_for(MESSAGE)
        if row.get("operation") == "pay" and '"turn"' in row["arguments"]:
            return statement.with_values(max_attempts=1)
        return None


@caught_by("other work starts in time", needs_server=True)
def one_type_at_a_time():
    """Hide the probes from the workers' polls while any backlogged actor has a ready message."""
    condition = (
        f"(actor_type <> '{config.PROBE_TYPE}' OR NOT EXISTS (SELECT 1 FROM {MESSAGE} other "
        f"WHERE other.actor_type = '{config.BACKLOGGED_TYPE}' AND other.ready IS NOT NULL))"
    )

    @rewrite_statements
    def hide_the_probes(statement):
        poll = r"(SELECT ready, actor_type, actor_id\b.*? WHERE )(.*)( ORDER BY ready, .*)"
        if match := re.fullmatch(poll, statement.sql):
            start, where, order = match.groups()
            return Statement(f"{start}({where}) AND {condition}{order}", statement.params)
        return None


@caught_by("what is due runs once and not early")
def woken_early():
    """Make delayed messages and one-off reminders due as soon as they are stored."""

    @rewrite_statements
    def drop_the_delay(statement):
        row = statement.row_for(MESSAGE)
        if row.get("operation") == "note" and row["status"] == "scheduled":
            return statement.with_values(due_at=row["created_at"])
        return None


@caught_by("cancel and retry do what they say", messages=150)
def retry_ignored():
    """Leave a dead message dead when it is retried."""

    @rewrite_statements
    def match_no_dead_message(statement):
        is_update = statement.matches(f"UPDATE {MESSAGE} ")
        return statement.replace("(?<!SET )status = 'dead'", "1 = 0") if is_update else None


@caught_by("the destroyed stay gone", messages=150)
def destroy_keeps_messages():
    """Keep a destroyed actor's unfinished messages, which then bring the actor back."""
    # Only the scenario that destroys an actor has a scenario's key, such as "e7", as an actor id.
    kept = f"actor_type = '{config.SCENARIO_TYPE}' AND SUBSTR(actor_id, 1, 1) = 'e'"

    @rewrite_statements
    def spare_the_unfinished(statement):
        if statement.matches(rf"DELETE .*\b{MESSAGE} .*WHERE "):
            return statement.restricted_to(f"NOT ({kept} AND finished_at IS NULL)")
        return None


@caught_by("a pruned key does not run again", messages=150)
def keys_not_remembered():
    """Keep neither record of a pruned key: its entry in the actor's row, and its hash."""

    @rewrite_statements
    def remember_no_keys(statement):
        return statement.replace("remembered_keys = %s", "remembered_keys = '[]'")

    @after_statements(rf"DELETE .*\b{MESSAGE} .*WHERE ")
    def delete_the_hashes(statement):
        return stored_rows("KeyHash").delete()[0]
