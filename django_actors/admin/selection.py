"""A list whose ticked rows can be acted on, after a confirmation."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _

from django_actors.admin.actions import Action
from django_actors.admin.confirmation import MAX_SELECTED, confirm
from django_actors.admin.pages import RowAdmin

_ROW_ID = re.compile("[0-9]{1,18}")


class SelectionAdmin(RowAdmin):
    large_columns: ClassVar[Sequence[str]]

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        """Leaves out the actions of the whole site, which would go round the services."""
        offered = super().get_actions(request)
        return {name: action for name, action in offered.items() if name in self.actions}

    def response_action(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if not self.is_selection(request, request.POST.getlist(ACTION_CHECKBOX_NAME)):
            return HttpResponseRedirect(request.get_full_path())
        return super().response_action(request, *args, **kwargs)

    def act_on_ticked(self, request: HttpRequest, action: Action) -> HttpResponse:
        """Only the ticked rows, whatever `select_across` says."""
        rows = self.selected(request, request.POST.getlist(ACTION_CHECKBOX_NAME))
        if not rows:
            return self.gone(request)
        fields = [("action", action.verb), *((ACTION_CHECKBOX_NAME, str(row.pk)) for row in rows)]
        back = request.get_full_path()
        return confirm(self, self.access(request), action, rows, back=back, fields=fields)

    def is_selection(self, request: HttpRequest, ids: Sequence[str]) -> bool:
        if 0 < len(ids) <= MAX_SELECTED and all(map(_ROW_ID.fullmatch, ids)):
            return True
        words = _("Select from 1 to %(limit)d rows. Nothing was changed.")
        messages.error(request, words % {"limit": MAX_SELECTED})
        return False

    def selected(self, request: HttpRequest, ids: Sequence[str]) -> list[Model]:
        """In the order sent, which is then the order in which messages join their mailboxes."""
        found = self.get_queryset(request).filter(pk__in=ids).defer(*self.large_columns)
        rows: list[Model] = list(found.order_by("pk"))
        if self.access(request).visible(rows) != rows:
            raise PermissionDenied
        return rows
