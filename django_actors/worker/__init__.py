"""The process that runs enqueued messages, sends deliveries and keeps the tables trim."""

from django_actors.worker.database_worker import Duties
from django_actors.worker.process import WorkerProcess

__all__ = ["Duties", "WorkerProcess"]
