"""Expiry: of three guests who stand idle past their time, two still wait for something."""

import time
from datetime import timedelta

from django_actors import Actor, operation, outbox
from django_actors.db import database
from django_actors.models import Instance, Message
from django_actors.operating.expiry import idle
from tests.chaos import rules
from tests.chaos.models import Note

_STAY = 5 * rules.DELAY


class Guest(Actor):
    actor_type = "chaos.Guest"
    actor_expires_after = timedelta(seconds=rules.DELAY)

    has_arrived: bool = False

    @operation
    def arrive(self, waits_for: str) -> None:
        self.has_arrived = True
        if waits_for == "alarm":
            self.remind(self.leave, after=_STAY)()
        elif waits_for == "taxi":
            call_taxi.enqueue(run_after=_STAY, reply_to=self.ride)

    @operation(internal=True)
    def leave(self) -> None:
        Note.objects.create(kind="left" if self.has_arrived else "lost", key=self.actor_id, at=0)

    @operation
    def ride(self, report: outbox.DeliveryReport) -> None:
        Note.objects.create(kind="left" if self.has_arrived else "lost", key=self.actor_id, at=0)


@outbox.channel("chaos.taxi", concurrency=1)
def call_taxi(delivery):
    pass


def lodge(_, key):
    for waits_for in "alarm", "taxi", "nothing":
        Guest.ref(f"{key} {waits_for}").arrive(waits_for)
    # In place of retention, since a stored message keeps its actor. The clerk counts on being the
    # only one to run `actors_prune`, which does both.
    Message.objects.filter(actor_type=Guest.actor_type, status="completed").delete()
    time.sleep(1.1 * rules.DELAY)
    expire()


def expire():
    for guests in idle(database(), [Guest.actor_type]):
        sum(guests.destroy())


def only_the_idle_expire(evidence):
    notes = set(Note.objects.filter(kind__in=["left", "lost"]).values_list("kind", "key"))
    here = set(Instance.objects.filter(actor_type=Guest.actor_type).values_list("actor_id"))
    for key in (errand.key for errand in evidence.chores if errand.kind == "lodge"):
        for name in f"{key} alarm", f"{key} taxi":
            if ("lost", name) in notes or ("left", name) not in notes:
                yield f"The guest {name} was taken while it waited."
        if (f"{key} nothing",) in here:
            yield f"The guest {key} nothing never expired."
