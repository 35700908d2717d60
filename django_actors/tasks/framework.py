"""Django's tasks framework: its own from Django 6 on, and before that the package."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import django
from django.conf import settings

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks import base
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.exceptions import InvalidTask
    from django.utils.json import normalize_json

    # A project, or an app that it uses, may still import from the package.
    _PACKAGES = ["django.tasks", *{"django_tasks"}.intersection(settings.INSTALLED_APPS)]
elif find_spec("django_tasks"):
    from django_tasks import base, checks  # noqa: F401
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.exceptions import InvalidTaskError as InvalidTask
    from django_tasks.utils import normalize_json

    _PACKAGES = ["django_tasks"]
else:
    raise ImportError("On Django 5.2, tasks need a package: pip install 'django-actors[tasks]'.")

__all__ = ["BaseTaskBackend", "InvalidTask", "base", "normalize_json"]


def _each(module: str, name: str) -> tuple[Any, ...]:
    return tuple(getattr(import_module(f"{package}.{module}"), name) for package in _PACKAGES)


TASK_CLASSES = _each("base", "Task")
ENQUEUED = _each("signals", "task_enqueued")
STARTED = _each("signals", "task_started")
FINISHED = _each("signals", "task_finished")
TaskResultDoesNotExist: type[Exception] = type(
    "TaskResultDoesNotExist", _each("exceptions", "TaskResultDoesNotExist"), {}
)
