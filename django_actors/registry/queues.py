"""Gives each task queue in `TASKS` its channel, before any task is imported."""

from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from django_actors.registry.channels import channels

PREFIX = "task:"
_BACKEND = "django_actors.tasks.Backend"


def is_queue(name: str) -> bool:
    return name.startswith(PREFIX) and name in channels and bool(channels[name].reserved)


def register() -> None:
    for name in [name for name in channels if is_queue(name)]:
        del channels[name]
    # Before Django 6, a project may have a setting of this name for something else.
    entries = getattr(settings, "TASKS", None)
    for alias, params in entries.items() if isinstance(entries, dict) else ():
        is_ours = isinstance(params, dict) and params.get("BACKEND") == _BACKEND
        # Django reports another backend that cannot load, and the system check our bad options.
        with suppress(ImproperlyConfigured if is_ours else Exception):
            backend = import_string(params["BACKEND"])
            if hasattr(backend, "register_queues"):
                backend(alias, params).register_queues()


@receiver(setting_changed)
def _follow_settings(setting: str, **kwargs: Any) -> None:
    if setting == "TASKS":
        register()
