from django.db import transaction
from django_tasks_db.models import DBTaskResult

from benchmarks.app.tasks import mark
from benchmarks.catalogue import TASKS_DB_SETTINGS
from benchmarks.contenders import POLL_SECONDS, Contender
from benchmarks.stage import expect


class TasksDb(Contender):
    name = "django-tasks-db"
    package = "django-tasks-db"
    tables = [DBTaskResult._meta.db_table]
    items = {"enqueue": 800, "one": 250, "deliveries": 250, "latency": 40}

    def worker(self, actors=None):
        return self.stage.command(
            "db_worker",
            "--no-startup-delay",
            f"--interval={POLL_SECONDS}",
            "--verbosity=0",
            settings=TASKS_DB_SETTINGS,
            # Otherwise its worker connects anew for every task.
            database={"CONN_MAX_AGE": None},
        )

    def fill(self, count, actors):
        self.enqueue_tasks(mark, range(count))

    @transaction.atomic
    def enqueue_tasks(self, task, numbers):
        for n in numbers:
            task.enqueue(n)

    def enqueue_each(self, numbers, keys=None):
        for n in numbers:
            mark.enqueue(n)

    def waiting(self):
        return DBTaskResult.objects.filter(status__in=["READY", "RUNNING"]).count()

    def check(self, count, actors):
        expect("Successful", DBTaskResult.objects.filter(status="SUCCESSFUL").count(), count)
