"""The chaos run's checks on the bank of `bank.py`, and the list of all checks.

A check takes the run's `Evidence`, and yields a sentence for each violation of one guarantee. What
should have happened comes from the journals. The library's tables are only compared with that.
"""

from collections import Counter, defaultdict
from datetime import timedelta

from django_actors.models import Delivery, Instance, Message
from tests.chaos import (
    carried_context,
    config,
    fairness_and_rates,
    live_queries,
    message_scenarios,
    ordered_deliveries,
    overlaps,
    probes,
    schedules,
    shared_commits,
    stored_data,
    task_checks,
    workers,
)

#: The schedule goes on until the workers stop, so a task this close to the stop may stay pending.
_JUST_BEFORE_THE_STOP = timedelta(seconds=2)


def money_is_conserved(evidence):
    """Check the bank's total, and each balance against the transfers in the callers' journals."""
    expected = dict.fromkeys(config.ACCOUNTS, config.OPENING_BALANCE)
    for request in evidence.requests.values():
        if request.operation == "adjust":
            expected[request.account] += request.amount
    for payment in evidence.payments.values():
        expected[payment.account] -= payment.amount
        expected[payment.to] += payment.amount
    total = sum(state.balance for state in evidence.states.values())
    if total != (opening := config.OPENING_BALANCE * len(config.ACCOUNTS)):
        yield f"The bank holds {total}, and opened with {opening}."
    for name, state in evidence.states.items():
        if state.balance != expected[name]:
            yield f"{name} holds {state.balance}, and the journals give {expected[name]}."


def each_message_committed_once(evidence):
    yield from _states_match_known_turns(evidence)
    yield from _entries_match_payments(evidence)
    for request in evidence.requests.values():
        if not request.acknowledged_at:
            yield f"{request.key} never got an answer."
        elif not request.status:
            yield f"{request.key} was acknowledged, and is lost."
        elif request.operation == "adjust" and not request.completed:
            yield f"{request.key} cannot be refused, yet is {request.status}."


def _states_match_known_turns(evidence):
    """Check that each account's turns are numbered 1, 2, 3 and so on, and give its checksum."""
    for name, state in evidence.states.items():
        numbers = [turn.number for turn in evidence.known_turns(name)]
        if numbers != list(range(1, state.turns + 1)):
            yield f"{name} counts {state.turns} turns, which are not its {len(numbers)} known ones."
        elif evidence.checksums(name)[-1] != state.checksum:
            yield f"{name}'s state was not made by its known turns."


def _entries_match_payments(evidence):
    payments = evidence.payments.items()
    yield from _same_items(
        "The payer's row",
        [(key, payment.account, payment.turn) for key, payment in payments],
        [(e.key, e.account, e.turn) for e in evidence.entries if e.kind == "pay"],
    )
    yield from _same_items(
        "The payee's row",
        [(key, payment.to) for key, payment in payments],
        [(e.key, e.account) for e in evidence.entries if e.kind == "receive"],
    )


def messages_ran_in_order(evidence):
    """Check each account's order of turns: for one caller, across callers, and for one payer."""
    by_account = defaultdict(list)
    for request in evidence.requests.values():
        if request.turn and request.acknowledged_at:
            by_account[request.account].append(request)
    for requests in by_account.values():
        for caller in config.CALLERS:
            yield from _ran_as_listed((_place(r), r.key) for r in requests if r.caller == caller)
        yield from _none_overtook_an_acknowledged(requests)
    # What one account sends to another arrives in the order of the turns that sent it.
    received = defaultdict(list)
    for entry in evidence.entries:
        if entry.kind == "receive" and (payment := evidence.payments.get(entry.key)):
            received[payment.account, entry.account] += [(_place(payment), entry.turn, entry.key)]
    for credits_ in received.values():
        yield from _ran_as_listed((turn, f"{key}'s credit") for _, turn, key in sorted(credits_))


def _place(request):
    """Return a number that sorts an account's requests in the order in which they ran.

    A rejected turn is rolled back, so the next turn gets the same number, and sorts just after it.
    """
    return (request.turn or 0) - (0 if request.completed else 0.5)


def _ran_as_listed(places_and_names):
    """Check that the places ascend. The pairs are in the order in which the messages were sent."""
    last_place, last_name = 0, None
    for place, name in places_and_names:
        if place < last_place:
            yield f"{name} ran before {last_name}, which was sent first."
        last_place, last_name = place, name


def _none_overtook_an_acknowledged(requests):
    """Check that no message ran before one that any caller knew to be stored when it was sent."""
    # Of the requests that have run so far, this is the one that was sent last.
    latest = None
    for request in sorted(requests, key=lambda r: (_place(r), r.began_at)):
        if latest and request.acknowledged_at < latest.began_at:
            yield f"{latest.key} ran before {request.key}, which was acknowledged before it began."
        if latest is None or request.began_at > latest.began_at:
            latest = request


def find_by_agrees_with_callers(evidence):
    return evidence.disagreements


def each_delivery_sent_and_acked_once(evidence):
    """Check that each payment has one receipt, sent at least once and acked by its last claim."""
    keys = [row.payload["key"] for row in evidence.receipts]
    yield from _same_items("The delivery of", evidence.payments, keys)
    for id_ in evidence.sends.keys() - {str(row.delivery_id) for row in evidence.receipts}:
        yield f"{id_} was sent, and has no row."
    for row in evidence.receipts:
        id_ = str(row.delivery_id)
        sends = evidence.sends.get(id_, ())
        accepted = {send.token: send.claim for send in sends if send.token}
        claims = [send.claim for send in sends]
        if not accepted:
            yield f"{id_} never reached the receiver."
        elif accepted.get(row.result) != row.claim_count:
            yield f"{id_} was not acked by its last claim, {row.claim_count}: {row}, {accepted}."
        if len(set(claims)) < len(claims):
            yield f"{id_} was sent twice under one claim: {claims}."
        # A kill can come between an ack and the signal that journals it, so none may be recorded.
        if (acks := evidence.acks.get(id_, [])) not in ([], [row.result]):
            yield f"{id_} has the result {row.result}, and was acked with {acks}."
        if row.attempts != (2 if row.payload["trouble"] == "send" else 1):
            yield f"{id_} counts {row.attempts} acks: {row}."


def each_report_arrived_once(evidence):
    """Check that each payer got one report on its receipt, and one on the payee's credit."""
    payers = {key: payment.account for key, payment in evidence.payments.items()}
    yield from _same_items(
        "The report",
        [
            (payers.get(row.payload["key"]), f"{row.delivery_id} success {row.result}")
            for row in evidence.receipts
        ],
        [(entry.account, entry.note) for entry in evidence.entries if entry.kind == "report"],
    )
    yield from _same_items(
        "The report of the credit",
        payers.items(),
        [(entry.key, entry.account) for entry in evidence.entries if entry.kind == "credited"],
    )


def nothing_dead_or_unfinished(evidence):
    """Check that all work of every load ended well, apart from bad tasks and what was cancelled."""
    messages = (
        Message.objects.exclude(status__in=["completed", "rejected"])
        .exclude(actor_type=config.SCENARIO_TYPE, status="cancelled")
        .exclude(operation=message_scenarios.CRON_OPERATION)
        .order_by("id")
    )
    columns = "actor_id", "operation", "idempotency_key", "status", "attempts", "conflicts"
    for row in messages.values(*columns, "crashes", "position", "ready", "due_at", "error"):
        yield f"Message {row}"
    cancelled = evidence.ordered_deliveries.cancelled_at
    last_moments = evidence.stopped_at - _JUST_BEFORE_THE_STOP
    deliveries = (
        Delivery.objects.exclude(status="success")
        .exclude(channel=config.ORDERED_CHANNEL, recipient__in=cancelled)
        .exclude(channel=config.TASK_CHANNEL, status="dead", idempotency_key__startswith="bad")
        .exclude(channel=schedules.TASK_CHANNEL, status="pending", created_at__gt=last_moments)
    )
    for row in deliveries.values():
        yield f"Delivery {row}"
    if messages.exists():
        # A worker's start marker that is still on an actor may explain why its messages are stuck.
        for row in Instance.objects.exclude(started_by=None).values("actor_id", "started_by"):
            yield f"Start marker {row}"


def _same_items(what, expected, seen):
    """Check that each item was seen exactly as often as expected, in any order."""
    expected, seen = Counter(list(expected)), Counter(seen)
    for item in expected.keys() | seen.keys():
        if seen[item] != expected[item]:
            yield f"{what} {item} is there {seen[item]} times, not {expected[item]}."


ALL_CHECKS = [
    money_is_conserved,
    each_message_committed_once,
    messages_ran_in_order,
    find_by_agrees_with_callers,
    each_delivery_sent_and_acked_once,
    each_report_arrived_once,
    *shared_commits.CHECKS,
    *message_scenarios.CHECKS,
    *ordered_deliveries.CHECKS,
    *carried_context.CHECKS,
    live_queries.watchers_follow_what_committed,
    *fairness_and_rates.CHECKS,
    *stored_data.CHECKS,
    schedules.each_occurrence_is_enqueued_once,
    *task_checks.CHECKS,
    overlaps.runs_overlap_only_if_a_host_was_away,
    workers.no_process_outlives_its_supervisor,
    nothing_dead_or_unfinished,
    probes.other_work_starts_in_time,
]
