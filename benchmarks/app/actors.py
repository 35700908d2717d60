import time

from benchmarks import stamps
from django_actors import Actor, operation, outbox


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
    def touch(self) -> int:
        self.calls += 1
        return self.calls


class Bother(Actor):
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
