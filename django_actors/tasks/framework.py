"""Import the tasks framework from Django or, before Django 6, from the `django-tasks` package.

The other modules of `tasks` take the framework's names from here. On Django 6 a project can have
both installed. The backend then accepts the tasks of both and sends the signals of both, which is
why the constants below are tuples.
"""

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
    # Importing `checks` registers the package's system check, which calls each backend's `check`.
    from django_tasks import base, checks  # noqa: F401
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.exceptions import InvalidTaskError as InvalidTask
    from django_tasks.utils import normalize_json

    _PACKAGES = ["django_tasks"]
else:
    raise ImportError("On Django 5.2, tasks need a package: pip install 'django-actors[tasks]'.")

__all__ = ["BaseTaskBackend", "InvalidTask", "base", "normalize_json"]


def _from_each_package(module: str, name: str) -> tuple[Any, ...]:
    return tuple(getattr(import_module(f"{package}.{module}"), name) for package in _PACKAGES)


TASK_CLASSES = _from_each_package("base", "Task")
ENQUEUED = _from_each_package("signals", "task_enqueued")
STARTED = _from_each_package("signals", "task_started")
FINISHED = _from_each_package("signals", "task_finished")
#: A subclass of each package's exception, so that either can be used to catch it.
TaskResultDoesNotExist: type[Exception] = type(
    "TaskResultDoesNotExist", _from_each_package("exceptions", "TaskResultDoesNotExist"), {}
)
