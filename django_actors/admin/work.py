"""What the pages of messages and of deliveries share: retrying and cancelling a selection."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import URLPattern
from django.utils.translation import gettext_lazy as _

from django_actors.admin import display, related
from django_actors.admin.access import Access
from django_actors.admin.actions import Action
from django_actors.admin.confirmation import MAX_SELECTED, confirm
from django_actors.admin.pages import RowAdmin
from django_actors.identifiers import parse_uuid
from django_actors.models import Delivery, Message

_ROW_ID = re.compile("[0-9]{1,18}")


class WorkAdmin(RowAdmin):
    retrying: ClassVar[Action]
    cancelling: ClassVar[Action]
    public_id: ClassVar[str]
    large_columns: ClassVar[Sequence[str]]
    actions = ("retry", "cancel")

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route(f"{action.verb}/", partial(self.action_view, action), action.verb)
            for action in (self.retrying, self.cancelling)
        ] + super().get_urls()

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        """By its row id or its public id, so that an alert can link to a page."""
        if uuid := parse_uuid(object_id, "The id"):
            return super().get_object(request, str(uuid), self.public_id)
        return super().get_object(request, object_id)

    def header(self, access: Access, row: Message | Delivery) -> dict[str, Any]:
        return {
            "buttons": self.buttons(access, row, [self.retrying, self.cancelling], id=row.pk),
            "history_url": access.url(f"{self.opts.model_name}_history", row.pk),
            "status": related.status(row),
        }

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        """Leaves out the actions of the whole site, which would go round the services."""
        offered = super().get_actions(request)
        return {name: action for name, action in offered.items() if name in self.actions}

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return self.access(request).may(self.retrying.name)

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return self.access(request).may(self.cancelling.name)

    @admin.action(description=_("Retry selected %(verbose_name_plural)s"), permissions=["retry"])
    def retry(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        return self._to_confirmation(request, self.retrying)

    @admin.action(description=_("Cancel selected %(verbose_name_plural)s"), permissions=["cancel"])
    def cancel(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        return self._to_confirmation(request, self.cancelling)

    def response_action(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if not self._is_selection(request, request.POST.getlist(ACTION_CHECKBOX_NAME)):
            return HttpResponseRedirect(request.get_full_path())
        return super().response_action(request, *args, **kwargs)

    def _to_confirmation(self, request: HttpRequest, action: Action) -> HttpResponse:
        """Only the ticked rows, whatever `select_across` says."""
        query = {"id": request.POST.getlist(ACTION_CHECKBOX_NAME), "list": request.GET.urlencode()}
        page = f"{self.opts.model_name}_{action.verb}"
        return HttpResponseRedirect(self.access(request).url(page, **query))

    def _is_selection(self, request: HttpRequest, ids: Sequence[str]) -> bool:
        if 0 < len(ids) <= MAX_SELECTED and all(map(_ROW_ID.fullmatch, ids)):
            return True
        words = _("Select from 1 to %(limit)d rows. Nothing was changed.")
        messages.error(request, words % {"limit": MAX_SELECTED})
        return False

    def action_view(self, action: Action, request: HttpRequest) -> HttpResponse:
        access, ids = self.access(request), request.GET.getlist("id")
        if not self._is_selection(request, ids):
            return HttpResponseRedirect(self.list_url(request))
        selected = self.get_queryset(request).filter(pk__in=ids).defer(*self.large_columns)
        # In the order sent, which is then the order in which they join their mailboxes.
        rows: list[Model] = list(selected.order_by("pk"))
        if not rows:
            return self.gone(request)
        if access.visible(rows) != rows:
            raise PermissionDenied
        if "list" in request.GET or len(rows) > 1:
            query = QueryDict(request.GET.get("list", "")).urlencode()
            back = f"{self.list_url(request)}?{query}".removesuffix("?")
        else:
            back = access.url_of(rows[0])
        return confirm(self, access, action, rows, back=back)

    @admin.display(description=_("status"))
    def state(self, row: Any) -> object:
        return related.status(row)

    @admin.display(description=_("created"))
    def created(self, row: Any) -> object:
        return display.moment(row.created_at)

    @admin.display(description=_("finished"))
    def finished(self, row: Any) -> object:
        return display.moment(row.finished_at)
