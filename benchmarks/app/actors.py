import os
import signal
import time
from itertools import count

from django.utils import timezone

from benchmarks import stamps
from benchmarks.app.models import Account
from django_actors import Actor, operation, outbox, query
from django_actors.models import Message


class Counter(Actor):
    count: int = 0
    last: int = -1
    out_of_order: int = 0
    calls: int = 0

    @operation
    def add(self, n: int) -> int:
        stamps.mark(n)
        self.count += 1
        self.out_of_order += n <= self.last
        self.last = n
        return self.count

    @operation
    def order(self, n: int) -> int:
        Account.objects.create(state={"n": n})
        outbox.enqueue("nothing", payload={"n": n})
        return self.add(n)

    @operation
    def insert(self, n: int) -> int:
        Account.objects.create(state={"n": n})
        return self.add(n)

    @operation
    def step(self, n: int, actors: int, steps: int) -> None:
        """Start step `n`, of `steps` that the actors share. This actor's next is `n` + `actors`."""
        self.add(n)
        if n < steps:
            # The sends have the stamps after those of the turns.
            payload = {"n": steps + actors + n, "actors": actors, "steps": steps}
            outbox.enqueue("nothing", payload=payload, reply_to=self.stepped)

    @operation
    def stepped(self, report: outbox.DeliveryReport) -> None:
        actors = report.payload["actors"]
        self.step(self.last + actors, actors, report.payload["steps"])

    @operation
    def touch(self) -> int:
        self.calls += 1
        return self.calls

    @operation
    def add_slowly(self, n: int, ms: int) -> None:
        self.add(n)
        time.sleep(ms / 1000)

    @operation
    def touch_slowly(self, ms: int) -> int:
        time.sleep(ms / 1000)
        return self.touch()

    @operation
    def die(self, n: int) -> None:
        """Each run stamps the next free number from `n` on."""
        stamps.mark(next(free for free in count(n) if not stamps.started(free)))
        os.kill(os.getpid(), signal.SIGKILL)


class Alarm(Actor):
    seconds_late: list[float] = []
    calls: int = 0

    @operation
    def start(self, every: float) -> None:
        self.remind(self.ring, every=every)()

    @operation(internal=True)
    def ring(self) -> None:
        now = timezone.now()
        due = Message.objects.get(reminder="ring", status="pending").queued_at
        self.seconds_late.append((now - due).total_seconds())

    @operation
    def touch_slowly(self, ms: int) -> int:
        time.sleep(ms / 1000)
        self.calls += 1
        return self.calls


class Beacon(Actor):
    flashed_at: float = 0

    @operation
    def flash(self) -> float:
        self.flashed_at = time.time()
        return self.flashed_at

    @query(live=True)
    def last(self) -> float:
        return self.flashed_at


class Bother(Actor):
    @operation
    def note(self, n: int) -> None:
        stamps.mark(n)

    @operation
    def stall(self, n: int) -> None:
        stamps.mark(n)
        time.sleep(10)

    @operation
    def fail(self, n: int) -> None:
        if not stamps.started(n):
            stamps.mark(n)
        raise RuntimeError("This turn always fails.")


@outbox.channel("nothing")
def send_nothing(delivery: outbox.ClaimedDelivery) -> None:
    stamps.mark(delivery.payload["n"])
