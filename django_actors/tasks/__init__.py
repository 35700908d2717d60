"""A backend for `django.tasks`, and on Django 5.2 for the `django-tasks` package.

A task is stored as a *delivery*, the library's unit of work that runs outside any transaction. Each
task queue is a *channel* named `task:QUEUE`, so tasks get the deliveries engine's retries, limits
and workers, and need no table of their own.

- `backend`: the backend class, which enqueues tasks, and the queues' options in `TASKS`.
- `calls`: how a call of a task is stored, and the extra options of `using`.
- `loading`: imports a task in a worker, and applies the task's own `options`.
- `run`: runs one attempt at a task, and describes a delivery as Django's `TaskResult`.
- `framework`: imports the tasks framework from Django or from the package.
"""

from django_actors.tasks.backend import Backend
from django_actors.tasks.calls import using
from django_actors.tasks.loading import options
from django_actors.tasks.run import current

__all__ = ["Backend", "current", "options", "using"]
