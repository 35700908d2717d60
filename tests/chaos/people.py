"""Forgetting: a person who is purged, and letters that are erased, about when they come due."""

import os
import random
import time

from django_actors import Actor, operation, outbox
from tests.chaos import journal, residue, rules, traps

CHANNEL = "chaos.letter"
MARKER = "forget.me"


class Person(Actor):
    actor_type = "chaos.Person"

    address: str = ""

    @operation
    def move(self, address: str) -> str:
        self.address = address
        Register.ref("register").enter.using(idempotency_key=os.urandom(8).hex()).enqueue(address)
        _write_to(f"purged {self.actor_id}")
        return address


class Register(Actor):
    """It keeps nothing itself. The library keeps its mail, and remembers its keys."""

    actor_type = "chaos.Register"

    @operation
    def enter(self, address: str) -> None:
        pass

    @operation
    def posted(self, report: outbox.DeliveryReport) -> None:
        pass


def _write_to(recipient):
    posted = Register.ref("register").posted
    for wait in None, rules.DELAY, 5 * rules.DELAY:
        send.enqueue(recipient=recipient, payload=MARKER, run_after=wait, reply_to=posted)


@outbox.channel(CHANNEL, concurrency=1)
def send(delivery):
    claimed = delivery.claimed_at.timestamp()
    journal.write(CHANNEL, "began", recipient=delivery.recipient, claimed=claimed)
    traps.reach(traps.SENT)


def forget(_, key):
    Person.ref(key).move(MARKER)
    _write_to(f"erased {key}")
    # A purge leaves unfinished mail to others, and a call runs that first.
    Register.ref("register").enter("")
    time.sleep(random.uniform(0, 2 * rules.DELAY))
    Person.ref(key).destroy(purge=True)
    purged = time.time()
    outbox.erase(f"erased {key}")
    return {"purged": purged, "erased": time.time()}


def the_forgotten_leave_no_trace(evidence):
    yield from (f"{place} has their data." for place, _ in residue.in_tables(MARKER))


def what_is_erased_is_never_sent(evidence):
    """By its claim's time: a worker can be frozen between its last look and the send."""
    done = {errand.key: errand.done for errand in evidence.chores}
    for start in journal.read(CHANNEL):
        how, key = start["recipient"].split()
        if how in done[key] and (late := start["claimed"] - done[key][how]) > 0:
            yield f"A letter of {key} was taken to be sent {late:.2f} s after it was {how}."


PROPERTIES = [the_forgotten_leave_no_trace, what_is_erased_is_never_sent]
