"""The clerk uses what the bank does not: due times, reminders, digests, and undoing.

It journals each errand and does it, from the top again whenever it is unsure or has been killed.
"""

import io
import random
import time
from datetime import timedelta

from django.core.management import call_command
from django.db import Error, connection, transaction
from django.utils import timezone

from django_actors import outbox
from django_actors.exceptions import ActorBusy, CallTimeout, MessagePruned
from django_actors.models import Delivery, Message
from tests.chaos import journal, rules, traps
from tests.chaos.desks import Desk
from tests.chaos.models import Note

_BETWEEN = 0.1


def _once(handle, key, **options):
    return handle.using(idempotency_key=key, **options)


def _about_when_due():
    time.sleep(random.uniform(0.7, 1.3) * rules.DELAY)


def delay(desk, key):
    _once(desk.note, key, run_after=rules.DELAY).enqueue(key)


def cancel(desk, key):
    message = _once(desk.note, key, run_after=rules.DELAY).enqueue(key)
    _about_when_due()
    return {"answer": message.cancel(), "status": str(message.outcome().status)}


def retry(desk, key):
    message = _once(desk.note_if_mended, key, max_attempts=1).enqueue(key)
    while message.outcome().status == "pending":
        time.sleep(_BETWEEN)
    Note.objects.get_or_create(kind="mended", key=key, at=0)
    return {"answer": message.retry()}


def remind(desk, key):
    _once(desk.set_alarm, key)(key)


def unremind(desk, key):
    remind(desk, key)
    _about_when_due()
    _once(desk.drop_alarm, f"drop {key}")(key)


def repeat(desk, key):
    _once(desk.set_series, key)(key, rules.RINGS)


def cron(desk, key):
    _once(desk.set_chime, key)()


def destroy(_, key):
    desk = Desk.ref(key)
    desk.set_series(key, 10**6)
    for _ in range(5):
        desk.note.enqueue(key)
    time.sleep(random.uniform(0, rules.DELAY))
    return {"answer": desk.destroy()}


def digest(desk, key):
    with transaction.atomic():
        for row in rules.digest_rows(key):
            outbox.enqueue(
                "chaos.summary",
                recipient=desk.actor_id,
                payload=row,
                idempotency_key=row,
                digest_key="all",
                run_after=rules.DELAY,
            )


def prune(desk, key):
    """The checker reads some rows, so only the others are made to look old."""
    try:
        _once(desk.note, key)(key)
    except MessagePruned:
        return {"answer": True}
    messages = Message.objects.exclude(actor_type="chaos.Account").filter(status="completed")
    deliveries = Delivery.objects.filter(
        channel__in=["chaos.probe", "chaos.summary"], status="success"
    )
    for rows in messages, deliveries:
        for id_ in list(rows.values_list("pk", flat=True)):
            rows.filter(pk=id_).update(finished_at=timezone.now() - timedelta(days=2))
    call_command("actors_prune", "--older-than=1d", stdout=io.StringIO())
    try:
        _once(desk.note, key)(key)
    except MessagePruned:
        return {"answer": True}
    return {"answer": False}


ERRANDS = [delay, cancel, retry, remind, unremind, repeat, destroy, digest, prune]


def run():
    number = 0
    for record in journal.read_backwards(rules.CLERK):
        number = record["number"] + 1
        if record["event"] != "done":
            _see_through(record["number"], sure=False)
        break
    # Every kind of errand is done at least once, however short the run.
    while number <= len(ERRANDS) or not journal.is_resting():
        _see_through(number, sure=True)
        number += 1
        time.sleep(_BETWEEN)


def _see_through(number, *, sure):
    errand = ERRANDS[number % len(ERRANDS)] if number else cron
    journal.write(rules.CLERK, "began", number=number, errand=errand.__name__)
    while True:
        try:
            told = errand(Desk.ref(f"d{number % 4}"), f"e{number}") or {}
        except (Error, ActorBusy, CallTimeout):
            sure = False
            connection.close()
            time.sleep(0.1)
        else:
            traps.reach(traps.COMMITTED)
            journal.write(rules.CLERK, "done", number=number, sure=sure, **told)
            return
