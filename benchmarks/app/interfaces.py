"""What the parts on interfaces load. In `actors.py`, the workers of every part would poll it."""

from base64 import b64encode
from typing import NamedTuple

from django.conf import settings
from typing_extensions import TypedDict

from benchmarks import stamps
from django_actors import Actor, operation, outbox, schedule

SECRET = b"only for the benchmarks"


class Line(TypedDict):
    sku: str
    quantity: int
    note: str


class Size(NamedTuple):
    """A payload, which is the lines of an order."""

    name: str
    lines: list[Line]


SMALL, LARGE = (
    Size(name, [Line(sku=f"sku-{n * 7919}", quantity=n, note="gift wrap") for n in range(count)])
    for name, count in [("100 B", 2), ("50 kB", 900)]
)


class Order(Actor):
    count: int = 0
    lines: list[Line] = []

    @operation
    def replace(self, lines: list[Line]) -> int:
        self.lines = lines
        self.count += 1
        return self.count

    @operation
    def postpone(self, names: list[str], cron: str | None = None) -> int:
        """Set or move a reminder for each name."""
        for name in names:
            self.remind(self.expire, name=name, cron=cron, after=None if cron else "1d")(0)
        self.count += 1
        return self.count

    @operation
    def expire(self, n: int) -> None:
        stamps.mark(n)
        self.count += 1


def endpoint(delivery: outbox.ClaimedDelivery) -> outbox.Endpoint:
    return outbox.Endpoint(settings.BENCH_WEBHOOK_URL, f"whsec_{b64encode(SECRET).decode()}")


for _n in range(getattr(settings, "BENCH_SCHEDULES", 0)):
    schedule(Order.ref(f"a{_n}").expire, name=f"expire {_n}", cron="@yearly")(_n)
