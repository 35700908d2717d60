"""The names that a project imports, from Django 6 or from the package on 5.2."""

import django

if django.VERSION >= (6, 0):
    from django.tasks import default_task_backend, exceptions, signals, task, task_backends
    from django.tasks.exceptions import InvalidTask

    PACKAGE = "django.tasks"
else:
    from django_tasks import default_task_backend, exceptions, signals, task, task_backends
    from django_tasks.exceptions import InvalidTaskError as InvalidTask

    PACKAGE = "django_tasks"

__all__ = ["InvalidTask", "default_task_backend", "exceptions", "signals", "task", "task_backends"]

IMMEDIATE = {"BACKEND": f"{PACKAGE}.backends.immediate.ImmediateBackend"}


def ours(names=("default", "reports"), **queues):
    """An entry for TASKS."""
    options = {"queues": queues}
    return {"BACKEND": "django_actors.tasks.Backend", "QUEUES": list(names), "OPTIONS": options}
