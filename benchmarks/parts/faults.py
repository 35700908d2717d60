"""What a fault costs the work that it did not touch, on two workers with deep backlogs."""

import time
from contextlib import ExitStack, contextmanager
from itertools import count

from django.db import connection, transaction
from django.db.models import Q

from benchmarks import stamps, tables
from benchmarks.app.actors import Bother, Counter
from benchmarks.contenders.ours import check_progress
from benchmarks.figures import Figure
from benchmarks.processes import LostProcesses
from benchmarks.stage import PATIENCE, WrongResult, expect
from django_actors import outbox
from django_actors.models import Delivery, Message, Worker

ACTORS, BACKLOG, TURN = 12, 12 * 400, 0.2
#: Seconds after the fault.
PROBES_FROM, RECOVERED_BY = 3, 10
WINDOW = 2
PROMPT_MS = 2000
#: The first stamp of the runs of the message that kills.
DEATHS = 100_000


class Fleet:
    """Two workers, restarted as by a service manager, and a client that sends unrelated work."""

    def __init__(self, stage, stack):
        self._start = lambda: stack.enter_context(stage.command("actors_worker"))
        self.workers = [self._start(), self._start()]
        self._lost = LostProcesses()
        #: The worker processes that were lost, which `finish` counts.
        self.deaths = None
        self.numbers = count(BACKLOG)
        #: For each kind of unrelated work, when each number was enqueued.
        self.sent = {"message": {}, "delivery": {}}
        self._next_probe = 0

    def run_until(self, condition, *, probing=False):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                reports = "\n".join(worker.report()[-2000:] for worker in self.workers)
                raise WrongResult(f"The workers stalled.\n{reports}")
            for index, worker in enumerate(self.workers):
                if not worker.running:
                    self.workers[index] = self._start()
            self._lost.watch(self.workers)
            if probing and time.monotonic() > self._next_probe:
                self._probe()
            time.sleep(0.02)

    def run_to(self, moment, **options):
        self.run_until(lambda: time.monotonic() >= moment, **options)

    def _probe(self):
        self._next_probe = time.monotonic() + 0.33
        for kind, enqueue in [
            ("message", lambda n: Counter.ref(f"p{n}").add.enqueue(n)),
            ("message", lambda n: Bother.ref(f"p{n}").note.enqueue(n)),
            ("delivery", lambda n: outbox.enqueue("nothing", payload={"n": n})),
        ]:
            n = next(self.numbers)
            self.sent[kind][n] = time.monotonic()
            enqueue(n)

    def longest_wait(self, kind):
        return 1000 * max(stamps.started(n) - sent for n, sent in self.sent[kind].items())

    def finish(self):
        """Let the unrelated work end, stop the workers, and check that what started is stored."""
        probes = [n for sent in self.sent.values() for n in sent]
        self.run_until(lambda: all(map(stamps.started, probes)))
        self.deaths = self._lost.count()
        for worker in self.workers:
            worker.wait_for_output("started")
            worker.terminate()
        expect("Exit codes", [worker.wait() for worker in self.workers], [0, 0])
        check_progress()
        started = sum(stamps.started(n) > 0 for n in range(next(self.numbers)))
        ended = Message.objects.filter(status__in=["completed", "dead"]).exclude(operation="die")
        sent = Delivery.objects.filter(status="success")
        expect("Work that ended, of all that started", ended.count() + sent.count(), started)


@contextmanager
def _busy_fleet(stage):
    tables.refill(BACKLOG, ACTORS, ms=round(1000 * TURN))
    with ExitStack() as stack:
        fleet = Fleet(stage, stack)
        fleet.run_until(lambda: Worker.objects.count() == 2)
        fleet.run_to(time.monotonic() + 0.5)
        yield fleet
        fleet.finish()


def _backlog_rate():
    """Over the last `WINDOW` seconds. A turn at its edge counts for the share that is inside."""
    now = time.monotonic()
    starts = map(stamps.started, range(BACKLOG))
    inside = (min(start + TURN, now) - max(start, now - WINDOW) for start in starts)
    return sum(seconds for seconds in inside if seconds > 0) / TURN / WINDOW


def _harmed():
    """Messages that were charged an attempt or a crash for what was not their doing."""
    charged = Q(status="dead") | Q(error__isnull=False) | Q(attempts__gt=1) | Q(crashes__gt=0)
    return Message.objects.filter(charged).exclude(operation="die").count()


def _waits(fault):
    return {
        kind: Figure(f"{fault}: longest wait of an unrelated {kind}", "ms", at_most=PROMPT_MS)
        for kind in ("message", "delivery")
    }


def _recovery(stage, fault, strike, kills):
    waits = _waits(fault)
    back = Figure(f"{fault}: throughput by {RECOVERED_BY} s against before", "x", at_least=0.8)
    errors = Figure(f"{fault}: messages charged, and other worker processes lost", "", at_most=0)
    for _ in range(stage.repeats):
        with _busy_fleet(stage) as fleet:
            fleet.run_to(time.monotonic() + WINDOW)
            before = _backlog_rate()
            strike(fleet)
            struck = time.monotonic()
            fleet.run_to(struck + PROBES_FROM)
            fleet.run_to(struck + RECOVERED_BY, probing=True)
            back.add_ratio(_backlog_rate(), before)
        for kind, figure in waits.items():
            figure.values.append(fleet.longest_wait(kind))
        errors.values.append(_harmed() + fleet.deaths - kills)
    return [*waits.values(), back, errors]


def killed_worker(stage):
    return _recovery(stage, "a killed worker", lambda fleet: fleet.workers[0].kill(), kills=1)


def restarted_database(stage):
    def restart(fleet):
        connection.close()
        stage.server.restart()

    return _recovery(stage, "a database restart", restart, kills=0)


def poison(stage):
    """The message that kills stands in the middle of a mailbox, so it shares a batch."""
    fault, actor = "a message that kills", Counter.ref("poisoned")
    took = Figure(f"{fault}: from its first run until it is dead", "s")
    runs = Figure(f"{fault}: processes killed", "")
    deaths = Figure(f"{fault}: worker processes among them", "")
    harmed = Figure(f"{fault}: bystanders charged or dead", "", at_most=0)
    waits = _waits(fault)
    pending = Message.objects.filter(actor_id="poisoned", status="pending")
    killer = Message.objects.filter(operation="die")
    for _ in range(stage.repeats):
        with _busy_fleet(stage) as fleet:
            with transaction.atomic():
                for place in range(11):
                    if place == 5:
                        actor.die.enqueue(DEATHS)
                    else:
                        actor.add.enqueue(next(fleet.numbers))
            fleet.run_until(killer.filter(status="dead").exists, probing=True)
            took.values.append(time.monotonic() - stamps.started(DEATHS))
            fleet.run_until(lambda: not pending.exists(), probing=True)
        expect("Its error", "WorkerCrashed" in str(killer.get().error), True)
        runs.values.append(next(n for n in count() if not stamps.started(DEATHS + n)))
        deaths.values.append(fleet.deaths)
        harmed.values.append(_harmed())
        for kind, figure in waits.items():
            figure.values.append(fleet.longest_wait(kind))
    return [took, runs, deaths, harmed, *waits.values()]
