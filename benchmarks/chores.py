"""The maintenance jobs that `benchmarks.retention` times, and the rows that each one needs."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from io import StringIO
from typing import NamedTuple

from django.conf import settings
from django.core.management import call_command
from django.utils import timezone

import django_actors
from django_actors import outbox
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.forgetting.actors import Desk, Letter, Person, Session, letters
from tests.lifecycle.actors import scripts
from tests.lifecycle.rows import finished_messages, old_profiles
from tests.secrets.actors import Safe, log_in
from tests.secrets.rows import LOGIN, NEW, OLD, SECRET

FILL_CHUNK = 5000
PERSON = Person.ref("p")


class Chore(NamedTuple):
    """One job: `fill(count)` stores its rows, and `is_done` checks what `run()` returned."""

    #: The row count of the smaller run.
    rows: int
    fill: Callable
    run: Callable
    is_done: Callable = lambda said, count: f" {count:,} " in said


def command(*arguments):
    out = StringIO()
    call_command(*arguments, stdout=out)
    return out.getvalue()


def in_chunks(fill):
    def fill_all(count):
        for start in range(0, count, FILL_CHUNK):
            fill(range(start, min(count, start + FILL_CHUNK)))

    return fill_all


def write(number):
    desk = Desk.ref(number % 10)
    letters.enqueue(recipient="to", payload=Letter(text="Dear"), reply_to=desk.posted)


def live_a_life(count):
    """Store `count` rows. A turn leaves its message, a delivery, a report and a keyed message."""
    numbers = iter(range(count))

    def send(self):
        write(number := next(numbers))
        Desk.ref(number % 10).file.using(idempotency_key=number).enqueue("text")

    scripts["send"] = send
    with django_actors.bulk():
        for _ in range(count // 4):
            PERSON.run.enqueue("send")
    drain(max_turns=2 * count)


def write_letters(count):
    """Store `count` deliveries, of which half are sent and reported, and half are pending."""
    for half in range(count // 2), range(count // 2, count):
        drain(max_turns=2 * count)
        with django_actors.bulk():
            for number in half:
                write(number)


def sessions(ids, days_ago):
    then = timezone.now() - timedelta(days=days_ago)
    like = {"actor_type": Session.actor_type, "created_at": then, "updated_at": then}
    Instance.objects.bulk_create(Instance(actor_id=str(id_), state={}, **like) for id_ in ids)


def old_secrets(count):
    """Store `count` instances, messages and deliveries each, encrypted with an old key."""
    settings.DJANGO_ACTORS["ENCRYPTION_KEYS"] = [OLD]
    for number in range(count):
        Safe.ref(number).put.using(idempotency_key="k")(SECRET)
        log_in.enqueue(payload=LOGIN)
    settings.DJANGO_ACTORS["ENCRYPTION_KEYS"] = [NEW, OLD]


def is_purged(found, count):
    left = Message.objects.filter(actor_id="p") | Message.objects.filter(origin="turn")
    return found and not (left.exists() or Delivery.objects.exists())


prune = partial(command, "actors_prune")

CHORES = {
    "prune": Chore(5000, in_chunks(lambda ids: finished_messages(len(ids), days_ago=31)), prune),
    "migrate": Chore(1000, in_chunks(old_profiles), partial(command, "actors_migrate")),
    "purge": Chore(1000, live_a_life, partial(PERSON.destroy, purge=True), is_purged),
    "erase": Chore(500, write_letters, partial(outbox.erase, "to"), int.__eq__),
    "expire": Chore(5000, in_chunks(partial(sessions, days_ago=91)), prune),
    "reencrypt": Chore(
        1000,
        old_secrets,
        partial(command, "actors_migrate", "--reencrypt"),
        lambda said, count: said.count(f" {count:,} ") == 3,
    ),
    "none-due": Chore(
        100_000,
        in_chunks(partial(sessions, days_ago=89)),
        prune,
        lambda said, count: "Destroyed" not in said,
    ),
}
