"""The process that runs enqueued messages, sends deliveries and keeps the tables trim."""

from django_actors.worker.process import WorkerProcess
from django_actors.worker.team import Duties

__all__ = ["Duties", "WorkerProcess"]
