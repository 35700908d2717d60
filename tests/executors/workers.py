"""Starting a worker that knows this folder's tasks and channels, and reading what it stored."""

from base64 import urlsafe_b64encode
from contextlib import contextmanager

from django.conf import settings as django_settings

from django_actors.models import Delivery
from tests.executors.probes import PATIENCE
from tests.harness.concurrency import eventually
from tests.tasks.framework import ours

ONE_AT_A_TIME = {"timeout": 1, "max_in_flight": 1, "max_attempts": 2, "backoff": 0}
QUEUES = {
    "default": {},
    "threads": {"executor": "thread"},
    "one-child": {"concurrency": 1},
    "one-thread": {"executor": "thread", "concurrency": 1},
    "two-children": {"concurrency": 2},
    "small": {"concurrency": 2, "max_memory": "256MiB"},
    "two-runs": {"concurrency": 1, "max_runs_per_process": 2},
    "many-runs": {"concurrency": 1, "max_runs_per_process": 100},
    "unused": {},
    "ordered-children": ONE_AT_A_TIME,
    "ordered-threads": {**ONE_AT_A_TIME, "executor": "thread"},
}
TASKS = {"default": ours(QUEUES, **QUEUES)}
ACTORS = {
    "CARRY": ["django_actors.carriers.language", "tests.executors.actors.tenant_carrier"],
    "ENCRYPTION_KEYS": [urlsafe_b64encode(b"e" * 32).decode()],
    "POLL_INTERVAL": 0.05,
}


class Worker:
    """A running `actors_worker`. `launcher` is a snippet that starts it in another way."""

    def __init__(self, spawn, folder, *arguments, launcher=None, settings=(), **options):
        self._flags = folder
        options["actors"] = ACTORS | options.get("actors", {})
        options["settings"] = {
            "INSTALLED_APPS": [*django_settings.INSTALLED_APPS, "tests.executors"],
            "TASKS": TASKS,
            "TEST_FLAGS_FOLDER": str(folder),
            **dict(settings),
        }
        command = "actors_worker", "--skip-checks", *arguments
        self.supervisor = (
            spawn.python(launcher, *command, **options) if launcher else spawn(*command, **options)
        )

    @property
    def process(self):
        """The worker process, as a `psutil.Process`."""
        return self.supervisor.wait_for_worker_process(timeout=PATIENCE)

    def wait_for_log(self, text):
        self.supervisor.wait_for_output(text, PATIENCE)

    @contextmanager
    def flag(self, name):
        """Make `probes.has_flag(name)` true during the block."""
        (self._flags / name).touch()
        try:
            yield
        finally:
            (self._flags / name).unlink()


def on(queue, task):
    return task.using(queue_name=queue)


def rows(sent):
    """Return a queryset of the delivery of a `TaskResult`, or of an earlier copy of the row."""
    return Delivery.objects.filter(delivery_id=getattr(sent, "delivery_id", sent.id))


def stored(sent):
    return rows(sent).get()


def stored_once(sent, **conditions):
    """Wait until the delivery meets the conditions, and return it."""
    return eventually(rows(sent).filter(**conditions).first, PATIENCE)


def ended(sent):
    return stored_once(sent, finished_at__isnull=False)


def result_of(sent):
    row = ended(sent)
    assert row.status == "success", row.failures or row.error
    return row.result


def counts(row):
    """Return what a delivery has been charged with."""
    return {"attempts": row.attempts, "lost_claims": row.lost_claims}
