"""The app's configuration: what the library sets up when Django starts."""

from django.apps import AppConfig
from django.contrib.auth.signals import user_logged_in, user_logged_out
from django.db.models.signals import pre_migrate
from django.utils.module_loading import autodiscover_modules
from django.utils.translation import gettext_lazy as _


class DjangoActorsConfig(AppConfig):
    name = "django_actors"
    verbose_name = _("Actors")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        # Importing `checks` registers the system checks, and importing `connection_state`
        # connects its signal receivers.
        from django_actors import channels, checks  # noqa: F401
        from django_actors.db import connection_state, writes  # noqa: F401
        from django_actors.db.migration_locks import limit_lock_waits
        from django_actors.http import cookie_logins
        from django_actors.registry.channels import register_task_queues

        pre_migrate.connect(limit_lock_waits, sender=self)
        writes.install()
        user_logged_in.connect(cookie_logins.on_login)
        user_logged_out.connect(cookie_logins.on_logout)
        channels.register_built_in()
        register_task_queues()
        # Each app's `actors.py` declares its actors, channels and schedules. This comes last,
        # because those modules may configure or replace the channels that are registered above.
        autodiscover_modules("actors")
