"""The one way in which the admin changes anything: ask the hook, confirm, act and log."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _

from django_actors.admin import display, history
from django_actors.admin.access import Access
from django_actors.admin.actions import Action
from django_actors.db import Database, database
from django_actors.exceptions import ActorBusy
from django_actors.timing.backoff import Deadline

if TYPE_CHECKING:
    from django_actors.admin.pages import Page

MAX_SELECTED = 100
#: Each busy actor costs `CALL_TIMEOUT`, and a web server would not wait for a hundred of them.
MAX_SECONDS = 15

_NAMED = 3


def confirm(
    page: Page,
    access: Access,
    action: Action,
    rows: Sequence[Model],
    *,
    back: str,
    then: str = "",
    fields: Sequence[tuple[str, str]] = (),
) -> HttpResponse:
    """`fields` repeat a list's own POST, which only asks: as in Django, `post` confirms it."""
    request, rows = access.request, list({action.target(row): row for row in rows}.values())
    others = [other for row in rows for other in action.others(row)]
    if access.visible(others) != others or not all(
        access.may(action.name, row) for row in [*rows, *others]
    ):
        raise PermissionDenied
    if request.method == "POST" and (not fields or request.POST.get("post")):
        _perform_all(request, action, rows)
        return HttpResponseRedirect(then or back)
    opts = rows[0]._meta
    what = str(rows[0]) if len(rows) == 1 else f"{len(rows)} {opts.verbose_name_plural}"
    context = {
        "title": action.question
        or _("%(action)s %(what)s?") % {"action": action.label, "what": what},
        "crumb": action.label,
        "action": action,
        "rows": [
            (page.describe(access, row), action.warning(row))
            if action.applies(row)
            else (page.describe(access, row), _("It will be left as it is."))
            for row in rows
        ],
        "back": back,
        "fields": fields,
    }
    return page.render(request, "confirm", context)


def _perform_all(request: HttpRequest, action: Action, rows: Sequence[Model]) -> None:
    done, unchanged, busy = list[Model](), list[Model](), list[Model]()
    db, deadline = database(), Deadline(MAX_SECONDS)
    for row in rows:
        if row in done:
            continue
        if not deadline.remaining:
            busy.append(row)
            continue
        try:
            perform = partial(_perform, db, request, action, row)
            changed = perform() if action.in_steps else db.retrier().commit(perform)
        except ActorBusy:
            busy.append(row)
        else:
            done += changed
            if not changed:
                unchanged.append(row)
    # One that had to wait may have gone with a later one of its digest.
    busy = [row for row in busy if row not in done]
    stopped = (
        _("Busy, so not finished (try again)")
        if action.in_steps
        else _("Busy, so not changed (try again)")
    )
    for level, words, some in (
        (messages.SUCCESS, action.done, done),
        (messages.WARNING, action.not_done, unchanged),
        (messages.ERROR, stopped, busy),
    ):
        if some:
            messages.add_message(request, level, f"{words}: {_names(some)}.")


def _perform(db: Database, request: HttpRequest, action: Action, row: Model) -> Sequence[Model]:
    """In one transaction, the entry precedes the commit, so no change goes unlogged."""
    outcome = action.perform(db, row)
    changed = outcome if isinstance(outcome, Sequence) else [row] if outcome else []
    history.record(request.user, action, changed)
    return changed


def _names(rows: Sequence[Model]) -> str:
    if len(rows) > _NAMED:
        return f"{len(rows)} {rows[0]._meta.verbose_name_plural}"
    return ", ".join(display.shortened(str(row), 150) for row in rows)
