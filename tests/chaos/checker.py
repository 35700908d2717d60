"""The promises, each as a function that yields its violations.

What should have happened comes from the callers' and the receiver's journals. The library's tables
are only ever compared with that.
"""

from collections import Counter, defaultdict
from datetime import timedelta

from django_actors.models import Delivery, Instance, Message
from tests.chaos import (
    errands,
    parcels,
    porter,
    probes,
    rules,
    senders,
    shipments,
    timetable,
    watcher,
)

_LAST_MOMENTS = timedelta(seconds=2)


def money_is_conserved(evidence):
    expected = dict.fromkeys(rules.ACCOUNTS, rules.OPENING_BALANCE)
    for request in evidence.requests.values():
        if request.operation == "adjust":
            expected[request.account] += request.amount
    for payment in evidence.payments.values():
        expected[payment.account] -= payment.amount
        expected[payment.to] += payment.amount
    total = sum(state.balance for state in evidence.states.values())
    if total != (opening := rules.OPENING_BALANCE * len(rules.ACCOUNTS)):
        yield f"The bank holds {total}, and opened with {opening}."
    for name, state in evidence.states.items():
        if state.balance != expected[name]:
            yield f"{name} holds {state.balance}, and the journals give {expected[name]}."


def each_message_committed_once(evidence):
    yield from _states_replay(evidence)
    yield from _rows_match_payments(evidence)
    for request in evidence.requests.values():
        if not request.acknowledged_at:
            yield f"{request.key} never got an answer."
        elif not request.status:
            yield f"{request.key} was acknowledged, and is lost."
        elif request.operation == "adjust" and not request.completed:
            yield f"{request.key} cannot be refused, yet is {request.status}."


def _states_replay(evidence):
    """Each account's turns are numbered, and replaying them must give the state that it has."""
    for name, state in evidence.states.items():
        history, trail = evidence.history(name), 0
        for _, kind, key in history:
            trail = rules.extend_trail(trail, kind, key)
        if [turn for turn, _, _ in history] != list(range(1, state.turns + 1)):
            yield f"{name} counts {state.turns} turns, which are not its {len(history)} known ones."
        elif trail != state.trail:
            yield f"{name}'s state was not made by its known turns."


def _rows_match_payments(evidence):
    payments = evidence.payments.items()
    yield from _exactly_once(
        "The payer's row",
        [(key, payment.account, payment.turn) for key, payment in payments],
        [(e.key, e.account, e.turn) for e in evidence.entries if e.kind == "pay"],
    )
    yield from _exactly_once(
        "The payee's row",
        [(key, payment.to) for key, payment in payments],
        [(e.key, e.account) for e in evidence.entries if e.kind == "receive"],
    )


def messages_ran_in_order(evidence):
    mail = defaultdict(list)
    for request in evidence.requests.values():
        if request.turn and request.acknowledged_at:
            mail[request.account].append(request)
    for requests in mail.values():
        for caller in rules.CALLERS:
            yield from _ascending((_place(r), r.key) for r in requests if r.caller == caller)
        yield from _overtakers(requests)
    # What one account sends to another arrives in the order of the turns that sent it.
    received = defaultdict(list)
    for entry in evidence.entries:
        if entry.kind == "receive" and (payment := evidence.payments.get(entry.key)):
            received[payment.account, entry.account] += [(_place(payment), entry.turn, entry.key)]
    for credits_ in received.values():
        yield from _ascending((turn, f"{key}'s credit") for _, turn, key in sorted(credits_))


def _place(request):
    """A rejected turn gives its number back, so it comes just before the turn that keeps it."""
    return (request.turn or 0) - (0 if request.completed else 0.5)


def _ascending(places):
    last_place, last = 0, None
    for place, name in places:
        if place < last_place:
            yield f"{name} ran before {last}, which was sent first."
        last_place, last = place, name


def _overtakers(requests):
    """Across callers, by the one monotonic clock that all of the journals share."""
    latest = None
    for request in sorted(requests, key=lambda r: (_place(r), r.began_at)):
        if latest and request.acknowledged_at < latest.began_at:
            yield f"{latest.key} ran before {request.key}, which was acknowledged before it began."
        if latest is None or request.began_at > latest.began_at:
            latest = request


def find_by_agrees_with_callers(evidence):
    return evidence.disagreements


def each_delivery_sent_and_acked_once(evidence):
    keys = [row.payload["key"] for row in evidence.deliveries]
    yield from _exactly_once("The delivery of", evidence.payments, keys)
    for id_ in evidence.sends.keys() - {str(row.delivery_id) for row in evidence.deliveries}:
        yield f"{id_} was sent, and has no row."
    for row in evidence.deliveries:
        id_ = str(row.delivery_id)
        accepted = {s.token: s.claim for s in evidence.sends.get(id_, ()) if s.token}
        claims = [send.claim for send in evidence.sends.get(id_, ())]
        # A kill can come between an ack and its signal, so one that is missing proves nothing.
        acks = evidence.acks.get(id_, [])
        if not accepted:
            yield f"{id_} never reached the receiver."
        elif accepted.get(row.result) != row.claim_count:
            yield f"{id_} was not acked by its last claim, {row.claim_count}: {row}, {accepted}."
        if len(set(claims)) < len(claims):
            yield f"{id_} was sent twice under one claim: {claims}."
        if acks not in ([], [row.result]):
            yield f"{id_} has the result {row.result}, and was acked with {acks}."
        if row.attempts != 1 + (row.payload["trouble"] == "send"):
            yield f"{id_} counts {row.attempts} acks: {row}."


def each_report_arrived_once(evidence):
    payers = {key: payment.account for key, payment in evidence.payments.items()}
    yield from _exactly_once(
        "The report",
        [
            (payers.get(row.payload["key"]), f"{row.delivery_id} success {row.result}")
            for row in evidence.deliveries
        ],
        [(entry.account, entry.note) for entry in evidence.entries if entry.kind == "report"],
    )
    yield from _exactly_once(
        "The report of the credit",
        payers.items(),
        [(entry.key, entry.account) for entry in evidence.entries if entry.kind == "credited"],
    )


def nothing_dead_or_unfinished(evidence):
    columns = "actor_id", "operation", "idempotency_key", "status", "attempts", "conflicts"
    left = Message.objects.exclude(status__in=["completed", "rejected"]).order_by("id")
    left = left.exclude(actor_type="chaos.Desk", status="cancelled").exclude(operation="chime")
    for row in left.values(*columns, "crashes", "position", "ready", "due_at", "error"):
        yield f"Message {row}"
    cancelled = {"channel": parcels.CHANNEL, "recipient__in": evidence.shipments.cancelled_at}
    unsent = Delivery.objects.exclude(status="success").exclude(**cancelled)
    # The schedule goes on until the workers stop.
    last_ticks = {"status": "pending", "created_at__gt": evidence.stopped_at - _LAST_MOMENTS}
    for row in unsent.exclude(channel="task:default", **last_ticks).values():
        yield f"Delivery {row}"
    if left.exists():
        for row in Instance.objects.exclude(started_by=None).values("actor_id", "started_by"):
            yield f"Marked {row}"


def _exactly_once(what, expected, seen):
    expected, seen = Counter(list(expected)), Counter(seen)
    for item in expected.keys() | seen.keys():
        if seen[item] != expected[item]:
            yield f"{what} {item} is there {seen[item]} times, not {expected[item]}."


PROPERTIES = [
    money_is_conserved,
    each_message_committed_once,
    messages_ran_in_order,
    find_by_agrees_with_callers,
    each_delivery_sent_and_acked_once,
    each_report_arrived_once,
    *errands.PROPERTIES,
    *shipments.PROPERTIES,
    *senders.PROPERTIES,
    watcher.watchers_follow_what_committed,
    *porter.PROPERTIES,
    timetable.each_occurrence_is_enqueued_once,
    nothing_dead_or_unfinished,
    probes.other_work_starts_in_time,
]
