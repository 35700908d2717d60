"""Starting workers that know `tests.faults.actors`, and reading what they did."""

from django.conf import settings

from django_actors.models import Delivery, Message
from tests.harness.concurrency import eventually
from tests.testapp.models import Note

#: For a machine so loaded that a process takes many seconds to start.
PATIENCE = 60


def with_subjects(**others):
    return {"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.faults"], **others}


class Workers:
    def __init__(self, spawn):
        self.spawn = spawn
        self.exit_codes = []

    def start(self, *arguments, database=None, settings=None, **actors):
        return self.spawn(
            "actors_worker",
            "--skip-checks",
            *arguments,
            actors={"POLL_INTERVAL": 0.05, "RETRY_BACKOFF": 0.01, **actors},
            database=database,
            settings=with_subjects(**settings or {}),
        )

    def supervise(self, until, *arguments, count=1, timeout=150, **options):
        """Replace each worker that exits, as a supervisor would, until the condition holds."""
        children = [self.start(*arguments, **options) for _ in range(count)]

        def step():
            for index, child in enumerate(children):
                if not child.running:
                    self.exit_codes.append(child.wait())
                    children[index] = self.start(*arguments, **options)
            return until()

        eventually(step, timeout, interval=0.1)
        return children


def all_finished():
    # Each kind of work can make the other, so one look at each could miss it.
    return not any(
        model.objects.filter(status__in=["scheduled", "pending", "in_flight"]).exists()
        for model in (Message, Delivery, Message)
    )


def finish():
    eventually(all_finished, PATIENCE, interval=0.05)


def ending(sent):
    outcome = sent.outcome()
    return outcome.status, outcome.attempts


def endings(model):
    return set(model.objects.values_list("status", "attempts"))


def notes():
    return sorted(Note.objects.values_list("text", flat=True))
