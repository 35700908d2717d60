"""What must work under every configuration. A child runs the parts that its arguments name."""

import io
import sys
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import time_machine
from django.core.management import call_command
from django.db import connections, transaction
from django.utils import timezone

import django_actors
from django_actors import outbox
from django_actors.db import write_alias
from django_actors.exceptions import MessageFailed, MessagePruned, Rejected
from django_actors.models import Delivery, Message
from django_actors.signals import delivery_finished, message_finished
from django_actors.testing import drain
from tests.deployments.actors import Diary, committed
from tests.deployments.site import asgi_get_all, wsgi_get
from tests.testapp.models import Note

#: Half an hour before Berlin's clocks go forward, and back.
BEFORE_CLOCK_CHANGES = [
    datetime(2031, 3, 30, 0, 30, tzinfo=UTC),
    datetime(2031, 10, 26, 0, 30, tzinfo=UTC),
]


def same(got, expected):
    assert got == expected, f"{got!r} is not {expected!r}"


@contextmanager
def raises(kind):
    with suppress(kind):
        yield
        raise AssertionError(f"{kind.__name__} was not raised")


def command(*arguments):
    output = io.StringIO()
    call_command(*arguments, stdout=output)
    return output.getvalue()


def messages():
    diary, alias, heard = Diary.ref("d"), write_alias(), []

    def hear(signal, **details):
        heard.append((signal, connections[alias].in_atomic_block))

    message_finished.connect(hear)
    delivery_finished.connect(hear)

    same([diary.write.using(idempotency_key="k")("called") for _ in range(2)], [1, 1])
    found = diary.find_by(idempotency_key="k")
    same(django_actors.find_by(request_id=found.request_id).outcome().result, 1)
    assert "completed" in command("actors_find", str(found.request_id))
    with raises(Rejected):
        diary.regret(True)
    with raises(MessageFailed):
        diary.regret(False)
    with raises(KeyError), transaction.atomic(using=alias):
        diary.write("rolled back")
        diary.write.enqueue("rolled back too")
        outbox.enqueue("echo", payload="rolled back")
        raise KeyError
    with django_actors.atomic(diary, Diary.ref("other")):
        diary.write("together")
        same(committed, ["called"])
    same(committed, ["called", "together"])
    same(heard, [(message_finished, False)] * 4)

    assert diary.write.using(run_after=3600).enqueue("cancelled").cancel()
    assert outbox.cancel(outbox.enqueue("echo", payload="cancelled").delivery_id)
    diary.write.using(reply_to=diary.heard).enqueue("enqueued")
    dead = diary.regret.using(max_attempts=1).enqueue(False)
    diary.plan.enqueue(0)
    diary.post.enqueue(None)
    diary.post.enqueue("digest")
    crowd = [Diary.ref(number) for number in range(12)]
    for entry in "abc":
        for member in crowd:
            member.write.enqueue(entry)
    command("actors_worker", "--burst", "--threads=8")

    entries = diary.read()
    same(entries[:3], ["called", "together", "enqueued"])
    same(sorted(entries[3:]), ["delivery success"] * 2 + ["message completed", "reminded"])
    same([member.snapshot().entries for member in crowd], [[*"abc"]] * 12)
    same(Note.objects.using(alias).count(), 4 + 36)
    same(sorted(row.status for row in Delivery.objects.all()), ["success"] * 2 + ["suppressed"])
    same(heard.count((delivery_finished, False)), 3)
    same(dead.outcome().status, "dead")
    command("actors_retry", str(dead.request_id))
    same(dead.outcome().status, "pending")
    drain()
    command("actors_migrate")
    command("actors_prune", "--older-than=0s", "--include-dead")
    same((Message.objects.count(), Delivery.objects.count()), (0, 0))
    with raises(MessagePruned):
        diary.find_by(idempotency_key="k")
    assert diary.destroy()
    assert not diary.exists()


def requests():
    connection = connections[write_alias()]
    same([wsgi_get(f"/sync/w/{entry}") for entry in "ab"], [(200, b"1"), (200, b"2")])
    same(connection.connection is not None, connection.settings_dict["CONN_MAX_AGE"] != 0)
    same(wsgi_get("/sync/w/doomed")[0], 500)
    kept = [] if connection.settings_dict["ATOMIC_REQUESTS"] else ["doomed", "doomed too"]
    same(Diary.ref("w").read(), ["a", "b", *kept])


def asgi():
    answers = asgi_get_all([f"/{kind}/a/{kind}{n}" for kind in ("sync", "async") for n in range(5)])
    entries = Diary.ref("a").read()
    same({status for status, _ in answers}, {200})
    named = [entries[int(count) - 1] for _, count in answers]
    same(named, [f"{kind}{n}" for kind in ("sync", "async") for n in range(5)])
    same(len(entries), 15)
    assert all(entries.index(f"before async{n}") < entries.index(f"async{n}") for n in range(5))


def clock_changes():
    for start in BEFORE_CLOCK_CHANGES:
        # A timestamp, since a datetime would make time-machine change the process's zone.
        with time_machine.travel(start.timestamp(), tick=False) as traveller:
            _an_hour_passes(Diary.ref(f"{start:%B}"), traveller)


def _an_hour_passes(diary, traveller):
    def claim():
        return Delivery.objects.claim(node_id="n", limit=5, ttl=3600, now=timezone.now())

    def look():
        drain(deliveries=False, raise_errors=True)
        command("actors_prune", "--older-than=1h")
        kept = django_actors.find_by(request_id=old.request_id) is not None
        claimed = claim()
        outbox.ack_many((record, outbox.Success()) for record in claimed)
        return sorted(diary.snapshot().entries), sorted(r.payload for r in claimed), kept

    old = diary.plan.enqueue(60)
    diary.write.using(run_after=timedelta(hours=1)).enqueue("delayed")
    outbox.enqueue("echo", payload="delayed", run_after=timedelta(hours=1))
    outbox.enqueue("echo", payload="claimed")
    same(len(claim()), 1)
    same(look(), ([], [], True))
    traveller.shift(timedelta(minutes=59))
    same(look(), ([], [], True))
    traveller.shift(timedelta(minutes=2))
    same(look(), (["delayed", "reminded"], ["claimed", "delayed"], False))


def main(parts):
    for part in parts:
        globals()[part]()
    sys.stdout.write("The scenario passed.")
