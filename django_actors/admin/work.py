"""The base class of the admin's pages for messages and for deliveries.

Both kinds of row are called *work*. Both have a status and a public UUID, and can be retried and
cancelled.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from django.contrib import admin
from django.contrib.admin.models import DELETION
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.translation import gettext_lazy as _

from django_actors.admin import display, related
from django_actors.admin.access import Access
from django_actors.admin.actions import Action
from django_actors.admin.confirmation import confirm
from django_actors.admin.pages import RowAdmin
from django_actors.models import Delivery, Message
from django_actors.operating.criteria import pasted_uuid


class WorkAdmin(RowAdmin):
    retry_action: ClassVar[Action]
    cancel_action: ClassVar[Action]
    #: The actions that a row's own page may offer.
    row_actions: ClassVar[Sequence[Action]]
    #: The name of the column with the row's UUID.
    public_id: ClassVar[str]
    actions: Any = ("retry", "cancel")

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route(f"{action.verb}/", partial(self.action_view, action), action.verb)
            for action in self.row_actions
        ] + super().get_urls()

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        """Find a row by its primary key or by its UUID, so that an alert can link to its page."""
        if uuid := pasted_uuid(object_id, "The id"):
            return super().get_object(request, str(uuid), self.public_id)
        return super().get_object(request, object_id)

    def header(self, access: Access, row: Message | Delivery) -> dict[str, Any]:
        """Return the context for the top of a row's page: its status, buttons and history link."""
        return {
            "buttons": self.buttons(access, row, self.row_actions, id=row.pk),
            "history_url": access.url(f"{self.opts.model_name}_history", row.pk),
            "status": related.status(row),
        }

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return self.access(request).may(self.retry_action.name)

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return self.access(request).may(self.cancel_action.name)

    @admin.action(description=_("Retry selected %(verbose_name_plural)s"), permissions=["retry"])
    def retry(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        return self.act_on_selected(request, self.retry_action)

    @admin.action(description=_("Cancel selected %(verbose_name_plural)s"), permissions=["cancel"])
    def cancel(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        return self.act_on_selected(request, self.cancel_action)

    def action_view(self, action: Action, request: HttpRequest) -> HttpResponse:
        """Confirm and carry out an action on the rows whose ids are in the query string."""
        access, ids = self.access(request), request.GET.getlist("id")
        if not self.check_selection(request, ids):
            return HttpResponseRedirect(self.list_url(request))
        rows = self.selected(request, ids)
        if not rows:
            return self.redirect_as_missing(request)
        back = access.url_of(rows[0]) if len(rows) == 1 else self.list_url(request)
        then = self.list_url(request) if action.log_flag == DELETION else back
        return confirm(self, access, action, rows, back=back, then=then)

    @admin.display(description=_("status"))
    def state(self, row: Any) -> object:
        return related.status(row)

    @admin.display(description=_("finished"))
    def finished(self, row: Any) -> object:
        return display.moment(row.finished_at)
