from uuid import uuid4

from benchmarks import stamps, tables
from benchmarks.app.actors import Counter
from benchmarks.contenders import Contender
from benchmarks.figures import OURS
from benchmarks.stage import expect
from benchmarks.yardsticks import ROWS
from django_actors import bulk
from django_actors.conf import settings
from django_actors.models import Delivery, Instance, Message


def counters():
    rows = Instance.objects.filter(actor_type="Counter", state__isnull=False)
    return dict(rows.values_list("actor_id", "state"))


def check_progress():
    """For work that was cut short: each completed message counted once, and in its order."""
    finished = Message.objects.filter(operation__in=["add", "add_slowly"], status="completed")
    completed = None
    # A killed worker's last commit can still land between the two reads.
    while completed != (completed := finished.count()):
        states = counters().values()
    expect("Counted messages", sum(state["count"] for state in states), completed)
    expect("Messages out of order", sum(state["out_of_order"] for state in states), 0)
    expect("Any progress", completed > 0, True)


def fill_remembered_keys():
    """Every actor starts with a full list, so each key that it learns pushes another out."""
    pattern = Counter.ref("pattern")
    for n in range(settings.RETAINED_IDEMPOTENCY_KEYS):
        pattern.add.using(idempotency_key=uuid4())(stamps.CAPACITY + n)
    tables.copy_actor(ROWS)
    Message.objects.all().delete()


def _handle(operation, n, keys):
    handle = getattr(Counter.ref(f"a{n % ROWS}"), operation)
    return handle.using(idempotency_key=keys[n]) if keys else handle


class Actors(Contender):
    name = OURS
    tables = tables.OURS
    items = {
        "keyed-call": 1500,
        "keyed-order": 1000,
        "keyed-enqueue": 1500,
        "distant-call": 200,
        "distant-enqueue": 300,
        "pooled-call": 1500,
        "pooled-enqueue": 1500,
        "wrapped-call": 1500,
        "wrapped-enqueue": 1500,
        "call": 1500,
        "enqueue": 1500,
        "many": 20_000,
        "spread": 20_000,
        "spread-orm": 5000,
        "one": 20_000,
        "chain": 5000,
        "steps": 300,
        "deliveries": 20_000,
        "latency": 40,
    }

    def worker(self, actors=None):
        return self.stage.command("actors_worker")

    def fill(self, count, actors, operation="add"):
        if actors:
            tables.fill_messages(count, actors, operation=operation)
        else:
            tables.fill_deliveries(count)

    def start_chains(self, steps, actors):
        with bulk():
            for n in range(actors):
                Counter.ref(f"a{n}").step.enqueue(n, actors, steps)

    def check_chains(self, steps, actors):
        # Each actor's last report has a turn too, which starts no step.
        self.check(steps + actors, actors)
        self.check(steps, None)

    def enqueue_each(self, numbers, keys=None):
        if keys:
            fill_remembered_keys()
        for n in numbers:
            _handle("add", n, keys).enqueue(n)

    def call_each(self, numbers, keys=None, operation="add"):
        if keys:
            fill_remembered_keys()
        results = [_handle(operation, n, keys)(n) for n in numbers]
        expect("Results", results, [n // ROWS + 1 for n in range(numbers.total)])
        self.check(numbers.total, ROWS)

    def waiting(self):
        return Message.objects.filter(status="pending").count()

    def unfinished(self):
        return (
            Message.objects.filter(status="pending", actor_type="Counter").exists()
            or Delivery.objects.filter(
                status__in=["pending", "in_flight"], next_attempt_at__isnull=False
            ).exists()
        )

    def check(self, count, actors):
        if not actors:
            expect("Sent", Delivery.objects.filter(status="success", attempts=1).count(), count)
            return
        completed = Message.objects.filter(actor_type="Counter", status="completed", attempts=1)
        expect("Completed", completed.count(), count)
        mail = {f"a{a}": range(a, count, actors) for a in range(min(actors, count))}
        expect(
            "Each actor's count, last message and messages out of order",
            {id_: (s["count"], s["last"], s["out_of_order"]) for id_, s in counters().items()},
            {id_: (len(numbers), numbers[-1], 0) for id_, numbers in mail.items()},
        )
