"""Sabotages of the commits that the quick turns of several actors share.

Each function is a deliberate bug that the named check of the chaos run must catch. The package's
`__init__.py` explains sabotages, and `hooks.py` has the decorators.
"""

import json
import re

from django.db.models import F

from tests.chaos import config
from tests.chaos.sabotages.hooks import (
    DELIVERY,
    INSTANCE,
    MESSAGE,
    Statement,
    after_statements,
    caught_by,
    rewrite_statements,
    stored_rows,
)


@caught_by("quick turns commit once and in order")
def state_of_a_companion():
    """Store the state of a shared commit's first actor in the rows of its companions too."""

    @rewrite_statements
    def take_the_first_state(statement):
        sql, params = statement
        if not (statement.matches(f"^UPDATE {INSTANCE} ") and "quick_turns" in str(params)):
            return None
        if match := re.search(r"\bstate = CASE id WHEN (\d+)", sql):
            return statement.replace(r"\bstate = CASE id", f"state = CASE {match[1]}")
        # PostgreSQL gets the states as one JSON object, by the ids of their rows.
        if match := re.search(r"\bstate = \(SELECT %s::jsonb\)", sql):
            index = sql.count("%s", 0, match.start())
            states = json.loads(params[index])
            params[index] = json.dumps(dict.fromkeys(states, next(iter(states.values()))))
            return Statement(sql, params)
        return None


@caught_by("companions spend no attempts")
def failure_charged_to_companions():
    """Count an attempt for every message of a shared commit in which a turn has failed."""
    from tests.chaos.shared_commits import FAILURE_TEXT, current_transaction

    @after_statements(f"UPDATE {MESSAGE} ", mentioning=FAILURE_TEXT)
    def charge_the_companions(statement):
        transaction = current_transaction()
        rows = stored_rows("Message", request_id__in=transaction.request_ids, status="completed")
        return transaction.is_shared and _by_id(rows).update(attempts=F("attempts") + 1)


@caught_by("a turn sends only if it commits")
def rows_of_a_shared_commit_lost():
    """Lose the deliveries that the turns of a shared commit have enqueued."""
    from tests.chaos.shared_commits import current_transaction

    @after_statements(f"INSERT INTO {DELIVERY} ", mentioning=config.QUICK_CHANNEL)
    def delete_the_deliveries(statement):
        transaction = current_transaction()
        rows = stored_rows("Delivery", channel=config.QUICK_CHANNEL, status="pending")
        own_rows = rows.filter(recipient__in=transaction.keys)
        return transaction.is_shared and _by_id(own_rows).delete()[0]


@caught_by("some commits were shared", messages=150)
def commits_never_shared():
    """Take every actor's state for too large to share a commit."""

    @rewrite_statements
    def measure_a_large_state(statement):
        return statement.replace(
            r"octet_length\(state\)|length\(CAST\(state AS BLOB\)\)", "9999999"
        )


def _by_id(rows):
    """Return a queryset for the same rows, whose UPDATE or DELETE locks no other row on MySQL."""
    return rows.model.objects.filter(pk__in=list(rows.values_list("pk", flat=True)))
