from benchmarks import tables
from benchmarks.app.actors import Counter
from benchmarks.contenders import Contender
from benchmarks.figures import OURS
from benchmarks.stage import expect
from benchmarks.yardsticks import ROWS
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


class Actors(Contender):
    name = OURS
    tables = tables.OURS
    items = {
        "call": 1500,
        "enqueue": 1500,
        "many": 20_000,
        "spread": 20_000,
        "one": 20_000,
        "deliveries": 20_000,
        "latency": 40,
    }

    def worker(self, actors=None):
        return self.stage.command("actors_worker")

    def fill(self, count, actors):
        if actors:
            tables.fill_messages(count, actors)
        else:
            tables.fill_deliveries(count)

    def enqueue_each(self, numbers):
        for n in numbers:
            Counter.ref(f"a{n % ROWS}").add.enqueue(n)

    def call_each(self, numbers):
        results = [Counter.ref(f"a{n % ROWS}").add(n) for n in numbers]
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
