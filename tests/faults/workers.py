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

    def start(self, *arguments, **options):
        """Start a worker from a command line, and give its supervisor."""
        return self.spawn("actors_worker", "--skip-checks", *arguments, **_overrides(**options))

    def start_unsupervised(self, *arguments, **options):
        """Start a worker that is a single process."""
        return self.spawn.unsupervised_worker(*arguments, **_overrides(**options))

    def finish_all(self, count=1, **options):
        """Start workers and wait until no work is left. Give the supervisors, which must remain."""
        supervisors = [self.start(**options) for _ in range(count)]

        def is_done():
            assert all(supervisor.running for supervisor in supervisors)
            return all_finished()

        eventually(is_done, 150, interval=0.1)
        return supervisors


def _overrides(database=None, settings=None, **actors):
    return {
        "actors": {"POLL_INTERVAL": 0.05, "RETRY_BACKOFF": 0.01, **actors},
        "database": database,
        "settings": with_subjects(**settings or {}),
    }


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
