"""All that a web process can write, done to the recorded rows, with the SQL that it takes."""

import contextlib

from django.core.management import call_command
from django.db import transaction

import django_actors
from django_actors import outbox
from django_actors.exceptions import MessageFailed, Rejected
from django_actors.models import Delivery
from tests.compatibility.actors import Logbook
from tests.compatibility.recording import dump

book, finished, told = Logbook.ref("web"), Logbook.ref("finished"), Logbook.ref("web told")


def capture():
    scripts = []
    for action in ACTIONS:
        statements = dump.statements_of(action)
        scripts.append(f"-- {action.__name__.replace('_', ' ')}\n{dump.script(statements)}")
    return "\n".join(scripts)


def first_call_on_an_actor():
    book.note("first call")


def call():
    book.note("call")


def call_with_a_key_and_a_report():
    book.note.using(idempotency_key="call", reply_to=told.heard)("keyed call")


def calls_that_end_badly():
    with contextlib.suppress(Rejected):
        book.refuse.using(idempotency_key="rejected")()
    with contextlib.suppress(MessageFailed):
        book.flaky.using(idempotency_key="dead")("dead")


def call_behind_a_pending_message():
    book.note.enqueue("earlier message")
    book.note("call behind it")


def call_in_a_transaction():
    with transaction.atomic(), django_actors.atomic(book, Logbook.ref("web locked")):
        book.note("atomic")


def reminders():
    book.plan("reminder", {"after": "1h"})
    book.plan("dropped", {"every": "1h"})
    book.drop("dropped")


def turns_that_send():
    Logbook.ref("web forwarding").forward("web other", "forwarded")
    Logbook.ref("web posting").post("from a turn")


def enqueue():
    book.note.using(idempotency_key="enqueued").enqueue("enqueued")


def schedule():
    book.note.using(run_after="2h").enqueue("scheduled")


def cancel_a_message():
    book.note.using(idempotency_key="cancelled").enqueue("cancelled").cancel()


def retry_a_message():
    finished.find_by(idempotency_key="dead").retry()


def destroy():
    Logbook.ref("owed").destroy()


def send(name, **options):
    return outbox.enqueue("courier", payload=name, idempotency_key=name, **options)


def claim(take=Delivery.objects.claim):
    [claimed] = take(node_id="web-1", channels=["courier"], limit=1)
    return claimed


def claim_extend_and_ack():
    send("acked", reply_to=told.delivered)
    claimed = claim()
    outbox.extend(claimed, 60)
    outbox.ack(claimed, outbox.Success("by hand"))


def claim_a_digest_and_put_it_off():
    send("put off", digest_key="news")
    outbox.ack(claim(Delivery.objects.claim_digest), outbox.Retry("busy", after="9d"))


def cancel_a_delivery():
    outbox.cancel(send("withdrawn").delivery_id)


def enqueue_a_delivery():
    send("queued", run_after="1h", expires_at="9d")


def retry_a_delivery():
    call_command("actors_retry", "--channel=bulletin")


def pause_and_resume():
    call_command("actors_pause", "webhook")
    call_command("actors_resume", "email")


ACTIONS = [
    first_call_on_an_actor,
    call,
    call_with_a_key_and_a_report,
    calls_that_end_badly,
    call_behind_a_pending_message,
    call_in_a_transaction,
    reminders,
    turns_that_send,
    enqueue,
    schedule,
    cancel_a_message,
    retry_a_message,
    destroy,
    claim_extend_and_ack,
    claim_a_digest_and_put_it_off,
    cancel_a_delivery,
    enqueue_a_delivery,
    retry_a_delivery,
    pause_and_resume,
]
