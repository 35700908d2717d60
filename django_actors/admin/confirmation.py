"""Carry out an `Action`: check the permission, ask for confirmation, make the change and log it.

Every change that the admin makes goes through `confirm`.
"""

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
    from django_actors.admin.pages import ReadOnlyAdmin

#: The most rows that one action takes.
MAX_SELECTED = 100
#: After this many seconds, the remaining rows are reported as busy. Waiting for one busy actor can
#: take `CALL_TIMEOUT`, and a web server would not wait that long for each of a hundred rows.
MAX_SECONDS = 15

#: A message to the user names this many rows at most. More rows are only counted.
_MAX_NAMED = 3


def confirm(
    page: ReadOnlyAdmin,
    access: Access,
    action: Action,
    rows: Sequence[Model],
    *,
    back: str,
    then: str = "",
    fields: Sequence[tuple[str, str]] = (),
) -> HttpResponse:
    """Show the page that confirms an action on the rows or, once confirmed, carry the action out.

    `back` is the URL to return to. `then` replaces that URL after the action, for a row whose page
    will be gone.

    `fields` are given for an action that was chosen in a list. The list's own POST only asks for
    the confirmation page, whose form repeats those fields and adds `post`, as Django's delete
    action does.
    """
    request = access.request
    rows = list({action.target(row): row for row in rows}.values())
    others = [other for row in rows for other in action.also_affects(row)]
    if access.visible(others) != others or not all(
        access.may(action.name, row) for row in [*rows, *others]
    ):
        raise PermissionDenied
    if request.method == "POST" and (not fields or request.POST.get("post")):
        _perform_all(request, action, rows)
        return HttpResponseRedirect(then or back)
    opts = rows[0]._meta
    what = display.name_of(rows[0]) if len(rows) == 1 else f"{len(rows)} {opts.verbose_name_plural}"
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
    """Act on each row in its own transaction, and tell the user what happened to the rows."""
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
            changed = perform() if action.commits_in_steps else db.retrier().commit(perform)
        except ActorBusy:
            busy.append(row)
        else:
            done += changed
            if not changed:
                unchanged.append(row)
    # A delivery that was busy may since have been retried, with a later delivery of its digest.
    busy = [row for row in busy if row not in done]
    stopped = (
        _("Busy, so not finished (try again)")
        if action.commits_in_steps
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
    """Act on one row, log the change, and return the rows that were changed.

    Unless the action commits in steps, this runs inside the change's transaction. The entry is then
    written before the change commits, so no change goes unlogged, whichever database has the log.
    """
    outcome = action.perform(db, row)
    changed = outcome if isinstance(outcome, Sequence) else [row] if outcome else []
    history.record(request.user, action, changed)
    return changed


def _names(rows: Sequence[Model]) -> str:
    if len(rows) > _MAX_NAMED:
        return f"{len(rows)} {rows[0]._meta.verbose_name_plural}"
    return ", ".join(display.shortened(display.name_of(row), 150) for row in rows)
