"""Sabotages of deliveries: acks, reports, order keys, limits and fairness.

Each function is a deliberate bug that the named check of the chaos run must catch. The package's
`__init__.py` explains sabotages, and `hooks.py` has the decorators.
"""

import random
import uuid
from datetime import timedelta

from django.utils import timezone

from tests.chaos import config, journal
from tests.chaos.sabotages.hooks import (
    DELIVERY,
    MESSAGE,
    Statement,
    after_statements,
    caught_by,
    rewrite_statements,
    stored_rows,
)

#: Matches the query that counts a channel's sends in flight, for `max_in_flight`.
_COUNTING_SENDS = rf"COUNT\(DISTINCT.* FROM {DELIVERY} .*status = 'in_flight'"


@caught_by("each delivery sent and acked once", messages=3000, freezes=10)
def ack_without_credential():
    """Let a worker ack a receipt even after another worker has taken its claim over."""
    credential = "claimed_by = %s AND claimed_at = %s AND claim_count = %s"
    weakened = f"(channel = '{config.RECEIPT_CHANNEL}' OR {credential})"

    @rewrite_statements
    def ignore_the_credential(statement):
        # Every ack sets the due time. Other changes keep the credential: a stale one could make a
        # finished row pending with no due time, which crashes the workers before the check has
        # anything to find.
        if credential in statement.sql and statement.matches("^SELECT |next_attempt_at = "):
            return Statement(statement.sql.replace(credential, weakened), statement.params)
        return None


@caught_by("each delivery sent and acked once")
def success_without_a_send():
    """Store some receipts as successful, so that they are never sent."""

    @rewrite_statements
    def store_as_successful(statement):
        row = statement.row_for(DELIVERY)
        if row.get("channel") == config.RECEIPT_CHANNEL and random.random() < 0.25:
            finished = {"finished_at": row["created_at"], "next_attempt_at": None}
            return statement.with_values(status="success", attempts=1, **finished)
        return None


@caught_by("each report arrived once")
def report_twice():
    """Enqueue the last report of each ack of receipts twice."""

    @after_statements(f"INSERT INTO {MESSAGE} ", mentioning="receipted")
    def insert_a_copy(statement):
        report = stored_rows("Message", operation="receipted").latest("pk")
        report.pk, report.request_id = None, uuid.uuid4()
        report.save()
        return True


@caught_by("each order key goes in order")
def snooze_lets_the_next_go():
    """Let the next delivery of an order key go while the earlier one is snoozed."""
    _let_the_next_go_after("snoozes")


@caught_by("each order key goes in order")
def failure_lets_the_next_go():
    """Let the next delivery of an order key go while the earlier one waits for its retry."""
    _let_the_next_go_after("fails")


def _let_the_next_go_after(trouble):
    # The column `convoy` holds a delivery's order group. A `Vacancy` row asks the next claim to
    # promote a new head for a group, whose number it gives with the lowest bit set.
    @after_statements(f"UPDATE {DELIVERY} .*attempted_by = claimed_by")
    def leave_the_order_group(statement):
        ordered = stored_rows("Delivery", channel=config.ORDERED_CHANNEL, convoy__isnull=False)
        acked = ordered.filter(status="pending", attempted_at__isnull=False)
        rows = [row for row in acked if row.payload == trouble]
        for row in rows:
            # The longer wait gives the next delivery time to overtake, even on a slow machine.
            later = timezone.now() + timedelta(seconds=1)
            acked.filter(pk=row.pk).update(convoy=None, next_attempt_at=later)
            stored_rows("Vacancy").create(channel=row.channel, convoy=row.convoy | 1)
        return rows


@caught_by("each order key goes in order")
def retry_forgets_the_order_key():
    """Put a dead delivery back outside its order group, so that it can overlap another send."""

    @after_statements(f"UPDATE {DELIVERY} .*finished_at = NULL")
    def leave_the_order_group(statement):
        ordered = stored_rows("Delivery", channel=config.ORDERED_CHANNEL, convoy__isnull=False)
        revived = ordered.filter(status="pending", attempts=0, attempted_at__isnull=False)
        dead_before = [row.pk for row in revived if row.payload == "dies"]
        return revived.filter(pk__in=dead_before).update(convoy=None, track=0)


@caught_by("live claims keep to the cap", messages=2000)
def cap_for_each_claim():
    """Apply `max_in_flight` to each claim alone, as if no other send were in flight."""

    @rewrite_statements
    def count_no_sends(statement):
        if statement.matches(_COUNTING_SENDS):
            return statement.replace("status = 'in_flight'", "1 = 0")
        return None


@caught_by("no slot leaks", messages=1500, kills=13)
def lost_claim_keeps_its_slot():
    """Count one send too many against `max_in_flight`, once any worker has lost a claim."""
    claim_was_lost = journal.folder() / "claim-was-lost"

    @after_statements(r"lost_claims = lost_claims \+ 1")
    def notice_a_lost_claim(statement):
        claim_was_lost.touch()
        return True

    @rewrite_statements
    def count_one_more(statement):
        is_count = statement.matches(_COUNTING_SENDS) and config.ORDERED_CHANNEL in statement.params
        if is_count and claim_was_lost.exists():
            return statement.replace(r"COUNT\(DISTINCT", "1 + COUNT(DISTINCT")
        return None


def _after_storing_a_fairness_batch(hook):
    after_statements(f"INSERT INTO {DELIVERY} ", mentioning=config.FAIRNESS_CHANNEL)(hook)


def _pending_fairness_batch():
    return stored_rows("Delivery", channel=config.FAIRNESS_CHANNEL, status="pending")


@caught_by("a batch is stored once and whole", messages=150)
def buffered_row_lost():
    """Lose one delivery of each batch that `bulk()` inserts."""

    @_after_storing_a_fairness_batch
    def delete_one_row(statement):
        return _pending_fairness_batch().filter(fairness_key="small").delete()[0]


@caught_by("the urgent go first", messages=150)
def priority_ignored():
    """Give deliveries with a priority the queue position (column `track`) of those with none."""

    @_after_storing_a_fairness_batch
    def reset_queue_positions(statement):
        return _pending_fairness_batch().exclude(priority=0).update(track=0)


@caught_by("fairness keys take turns", messages=150)
def fairness_key_ignored():
    """Give deliveries with a fairness key the queue position of those with none."""

    @_after_storing_a_fairness_batch
    def reset_queue_positions(statement):
        return _pending_fairness_batch().exclude(fairness_key="").update(track=0)


@caught_by("starts keep to the rates", messages=150)
def rate_ignored():
    """Read every rate-limit row as if no send had ever started."""

    @rewrite_statements
    def forget_the_last_start(statement):
        return statement.replace(r", last_start\b(?=.* FROM django_actors_gate )", ", 0")
