"""The table of logouts from signed-cookie sessions. `django_actors.http` uses it."""

from typing import ClassVar, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.db.fields import UTCDateTimeField
from django_actors.models.reporting import PrimaryManager


class Logout(models.Model):
    """A logout from a session that is kept in a signed cookie.

    Such a logout only deletes the browser's cookie, and leaves no trace on the server. The login's
    open streams of live queries look for this row, so that they end too.
    """

    # The id that the library gave to the login.
    login = models.UUIDField(_("login"), db_index=True)
    created_at = UTCDateTimeField(_("created at"), db_index=True)

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        verbose_name = _("logout")
        verbose_name_plural = _("logouts")
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.login)
