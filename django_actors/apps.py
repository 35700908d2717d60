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
        from django_actors import channels, checks  # noqa: F401
        from django_actors.db import connection_state, stray_writes  # noqa: F401
        from django_actors.db.migration_locks import limit_lock_waits
        from django_actors.http import cookie_logins
        from django_actors.registry import queues

        pre_migrate.connect(limit_lock_waits, sender=self)
        stray_writes.install()
        user_logged_in.connect(cookie_logins.on_login)
        user_logged_out.connect(cookie_logins.on_logout)
        channels.register_built_in()
        queues.register()
        autodiscover_modules("actors")
