"""The clerk uses what the bank does not: due times, reminders, digests, and undoing.

It journals each errand and does it, from the top again whenever it is unsure or has been killed.
"""

import io
import random
import time
from datetime import timedelta

from django.core.management import CommandError, call_command
from django.db import Error, connection, transaction
from django.utils import timezone

from django_actors import outbox
from django_actors.exceptions import ActorBusy, CallTimeout, MessagePruned
from django_actors.models import Delivery, Message
from tests.chaos import journal, rules, shifts, traps
from tests.chaos.desks import Desk
from tests.chaos.models import Note

_BETWEEN = 0.1
_PRUNED_TYPES = ["chaos.Desk", "chaos.Mill", "chaos.Probe"]
#: It looks no further back, so as not to read all of the bank's rows each time.
_LATELY = timedelta(seconds=20)
_AT_ONCE = 50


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
    now = timezone.now()
    messages = Message.objects.filter(actor_type__in=_PRUNED_TYPES, status="completed")
    deliveries = Delivery.objects.filter(
        channel__in=["chaos.probe", "chaos.summary"],
        status="success",
        finished_at__gt=now - _LATELY,
    )
    for rows in messages, deliveries:
        ids = list(rows.values_list("pk", flat=True))
        for start in range(0, len(ids), _AT_ONCE):
            some = rows.model.objects.filter(pk__in=ids[start : start + _AT_ONCE])
            some.update(finished_at=now - timedelta(days=2))
    call_command("actors_prune", "--older-than=1d", stdout=io.StringIO())
    try:
        _once(desk.note, key)(key)
    except MessagePruned:
        return {"answer": True}
    return {"answer": False}


ERRANDS = [delay, cancel, retry, remind, unremind, repeat, destroy, digest, prune]


def run():
    work_through(
        rules.CLERK,
        lambda number: ERRANDS[number % len(ERRANDS)] if number else cron,
        at_least=len(ERRANDS) + 1,
        pause=lambda number: _BETWEEN,
    )


def work_through(name, errand_for, *, at_least, pause):
    """`at_least` lets every kind of errand be done once, however short the run."""
    number = 0
    for record in journal.read_backwards(name):
        number = record["number"] + 1
        if record["event"] != "done":
            _see_through(name, number - 1, errand_for(number - 1), sure=False)
        break
    while number < at_least or not journal.is_resting():
        _see_through(name, number, errand_for(number), sure=True)
        number += 1
        shifts.wait(pause(number))


def _see_through(name, number, errand, *, sure):
    journal.write(name, "began", number=number, errand=errand.__name__)
    told, tries = until_sure(errand, Desk.ref(f"d{number % 4}"), f"e{number}")
    traps.reach(traps.COMMITTED)
    journal.write(name, "done", number=number, sure=sure and tries == 1, **told or {})


def until_sure(function, *args):
    """Its result, and how many tries that took."""
    tries = 0
    while True:
        tries += 1
        try:
            return function(*args), tries
        except (Error, ActorBusy, CallTimeout, CommandError) as error:
            journal.write("doubts", function.__name__, why=repr(error))
            connection.close()
            time.sleep(0.1)
