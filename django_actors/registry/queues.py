"""Register a channel for each task queue in the setting `TASKS`.

`django_actors.tasks` stores a task as a delivery on the channel `task:QUEUE`. This module does not
import that package, which on Django 5.2 needs a dependency that a project may lack.
"""

from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from django_actors.registry.channels import channels

#: The channel of the task queue `emails` is named `task:emails`.
PREFIX = "task:"
_TASK_BACKEND = "django_actors.tasks.Backend"


def is_queue(name: str) -> bool:
    """Whether a channel is a task queue, and not a project's channel with a similar name."""
    return name.startswith(PREFIX) and name in channels and bool(channels[name].reserved)


def register_task_queues() -> None:
    """Replace the task queues' channels with the channels that the setting `TASKS` describes.

    It runs at start-up, so that a worker knows the queues before any task has been imported.
    """
    for name in [name for name in channels if is_queue(name)]:
        del channels[name]
    # Before Django 6, a project may have a setting of this name for something else.
    entries = getattr(settings, "TASKS", None)
    if not isinstance(entries, dict):
        return
    for alias, params in entries.items():
        is_ours = isinstance(params, dict) and params.get("BACKEND") == _TASK_BACKEND
        # Start-up must not fail here. Django reports another package's backend that cannot load,
        # and the system check E010 reports bad options of this library's backend.
        with suppress(ImproperlyConfigured if is_ours else Exception):
            backend = import_string(params["BACKEND"])
            if hasattr(backend, "register_queues"):
                backend(alias, params).register_queues()


@receiver(setting_changed)
def _follow_tasks_setting(setting: str, **kwargs: Any) -> None:
    """Register the task queues again when a test overrides `TASKS`."""
    if setting == "TASKS":
        register_task_queues()
