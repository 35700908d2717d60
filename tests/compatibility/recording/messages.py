"""Leave messages in every state. Each actor is named for what it shows."""

import contextlib
import signal
from datetime import timedelta

import time_machine
from django.core.management import call_command
from django.db import transaction

from django_actors.exceptions import MessageFailed, Rejected
from django_actors.models import Instance, Message, Worker
from django_actors.testing import drain
from tests.compatibility import worker
from tests.compatibility.actors import RECORDED_AT, Cabinet, Logbook
from tests.compatibility.values import THINGS
from tests.harness.children import Spawner
from tests.harness.concurrency import eventually


def stage(url):
    """Return the request id of each message that has a key."""
    # In this order, since `drain` and a worker would run whatever a later step leaves waiting.
    pruned()
    finished()
    blocked()
    crashed(url)
    waiting()
    keyed = Message.objects.exclude(idempotency_key=None).order_by("pk")
    return {f"message {row.idempotency_key}": row.request_id for row in keyed}


def key(handle, name, **options):
    return handle.using(idempotency_key=name, **options)


def pruned():
    book = Logbook.ref("pruned")
    with time_machine.travel(RECORDED_AT - timedelta(days=40), tick=False):
        key(book.note, "pruned")("long ago")
        key(book.measure, "too long to remember")("x" * 20_000)
        key(Cabinet.ref("pruned").store, "pruned things")(THINGS)
    call_command("actors_prune")


def finished():
    book = Logbook.ref("finished")
    key(book.note, "called")("called")
    key(book.note, "completed").enqueue("completed")
    key(book.refuse, "rejected").enqueue()
    key(book.flaky, "dead", max_attempts=1).enqueue("dead")
    key(book.note, "cancelled").enqueue("cancelled").cancel()
    with contextlib.suppress(MessageFailed):
        key(book.flaky, "failed call")("failed call")
    key(Cabinet.ref("full").store, "things")(THINGS)
    # Ids that a careless collation would take for one.
    for actor_id in "Ü", "ü", "u", "u ":
        Logbook.ref(actor_id).note(actor_id)
    drain()


def blocked():
    book = Logbook.ref("blocked")
    key(book.note, "woken", run_after=timedelta(seconds=1)).enqueue("woken")
    key(book.flaky, "retrying").enqueue("retrying")
    key(book.note, "parked").enqueue("parked")
    key(Logbook.ref("rejoined").flaky, "rejoined", max_attempts=1).enqueue("rejoined")
    with time_machine.travel(RECORDED_AT + timedelta(seconds=1), tick=False):
        drain()
    book.note.enqueue("last")


def crashed(url):
    """One worker leaves a start marker. A second finds it, and dies of the first suspect."""
    book = Logbook.ref("suspected")
    with Spawner(url) as spawn:
        first = worker.start(spawn, RECORDED_AT, "--only=messages")
        eventually(Worker.objects.exists, timeout=60)
        with transaction.atomic():
            key(book.fatal, "suspect").enqueue("suspect")
            book.note.enqueue("bystander")
        assert first.wait() == -signal.SIGKILL, first.report()
        marker = Instance.objects.values("started_by", "started_at").get(actor_id="suspected")
        second = worker.start(spawn, RECORDED_AT, "--only=messages")
        assert second.wait() == -signal.SIGKILL, second.report()
        # A third worker leaves a heartbeat that names a channel.
        third = worker.start(spawn, RECORDED_AT, "--only=deliveries", "--channel=courier")
        eventually(lambda: Worker.objects.count() == 3, timeout=60)
        third.kill()
    # A marker that no worker has found yet. A real one would not have outlived the second worker.
    marked = Logbook.ref("marked")
    marked.note("before")
    marked.fatal.enqueue("interrupted")
    Instance.objects.filter(actor_id="marked").update(**marker)


def waiting():
    rejoined = Logbook.ref("rejoined")
    rejoined.note.enqueue("ahead")
    rejoined.find_by(idempotency_key="rejoined").retry()
    rejoined.note.enqueue("behind")

    new = Logbook.ref("new")
    key(new.note, "scheduled", run_after="3h").enqueue("scheduled")
    key(new.note, "waiting").enqueue("first")
    key(new.count, "query").enqueue()
    new.note.enqueue("second")
    key(Cabinet.ref("new").store, "waiting things").enqueue(THINGS)

    reminded = Logbook.ref("reminded")
    reminded.plan("once", {"after": "2h"})
    reminded.plan("every", {"every": "6h"})
    reminded.plan("cron", {"cron": "0 6 * * *", "timezone": "Europe/Berlin"})

    Logbook.ref("owed").forward("owing", "forwarded")
    reporting, heard = Logbook.ref("reporting"), Logbook.ref("told").heard
    reporting.note.using(reply_to=heard)("reported")
    with contextlib.suppress(Rejected):
        reporting.refuse.using(reply_to=heard)()

    # The highest ids now belong to no row.
    destroyed = Logbook.ref("destroyed")
    key(destroyed.note, "destroyed")("destroyed")
    destroyed.destroy()
