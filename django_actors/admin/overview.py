"""The admin's overview page: what is waiting, what has died and which workers are running.

The figures come from `operating.status`. Each count links to the list of the rows that it counted,
and the page leaves out the actor types and channels that the user may not view. Channels are paused
and resumed from this page.

The `_*_row` functions return the template's context for one row of a table. Their `url` argument
builds the URL of a list that is already filtered to that row's actor type, channel or task.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from django.apps.registry import Apps
from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db import models
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_actors.admin import display, history, related
from django_actors.admin.access import Access
from django_actors.admin.actions import PAUSE_CHANNEL, RESUME_CHANNEL, Action
from django_actors.admin.confirmation import confirm
from django_actors.admin.display import ListUrl, Table, bar_chart, linked_count
from django_actors.admin.pages import ReadOnlyAdmin
from django_actors.db import database
from django_actors.exceptions import UnknownChannel
from django_actors.identifiers import MAX_NAME_LENGTH
from django_actors.models import Delivery, Message, PausedChannel
from django_actors.operating import status
from django_actors.operating.schedules import ScheduleStatus, schedules
from django_actors.operating.status import ChannelFigures

#: The number of rows after which a count stops. It is lower than in `actors_status`, because the
#: page is opened often and shows many counts.
MAX_COUNTED = 1_000
#: The status filter that lists the deliveries which a reason for waiting has counted.
_STATUS_FILTER_OF_REASON = {
    "order_key": "held",
    "retry_or_snooze": "put_off",
    "cannot_run": "cannot_run",
}


class Overview(models.Model):
    """A model without a table. The admin's menu lists only models, so the overview needs one."""

    id = models.AutoField(primary_key=True)

    class Meta:
        # A separate app registry hides this model from migrations, permissions and `dumpdata`.
        apps = Apps()
        app_label = "django_actors"
        managed = False
        verbose_name = verbose_name_plural = _("overview")

    def __str__(self) -> str:
        return str(self._meta.verbose_name)


class OverviewAdmin(ReadOnlyAdmin):
    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("", self.changelist_view, "changelist"),
            self.route("pause/", partial(self.channel_view, PAUSE_CHANNEL), "pause"),
            self.route("resume/", partial(self.channel_view, RESUME_CHANNEL), "resume"),
        ]

    def has_view_permission(self, request: HttpRequest, obj: models.Model | None = None) -> bool:
        access = self.access(request)
        return access.may("view_message") or access.may("view_delivery")

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        """Show the overview, which takes the place of this model's list."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        access = self.access(request)
        db = database()
        figures, intervals = status.status(db, MAX_COUNTED), status.throughput(db, cap=MAX_COUNTED)
        context: dict[str, Any] = {
            "title": _("Overview"),
            "workers": figures.workers,
            "active_workers": figures.active_workers,
            "charts": [],
            "tables": [_schedule_table(access, figures.channels), _worker_table(access, figures)],
        }
        if access.may("view_message"):
            context |= _message_context(access, figures)
            url = partial(access.url, "message_changelist")
            context["charts"] += [
                bar_chart(_("Messages done"), intervals, lambda b: b.messages, url, "done"),
                bar_chart(
                    _("Messages that died"), intervals, lambda b: b.dead_messages, url, "dead"
                ),
            ]
        if access.may("view_delivery"):
            context |= _delivery_context(access, figures)
            url = partial(access.url, "delivery_changelist")
            context["charts"] += [
                bar_chart(_("Deliveries done"), intervals, lambda b: b.deliveries, url, "done"),
                bar_chart(
                    _("Deliveries that died"), intervals, lambda b: b.dead_deliveries, url, "dead"
                ),
            ]
        return self.render(request, "overview", context)

    def channel_view(self, action: Action, request: HttpRequest) -> HttpResponse:
        """Confirm and carry out the pausing or resuming of the channel in the query string."""
        access, typed = self.access(request), request.GET.get("channel", "")
        if not access.may("view_delivery"):
            raise PermissionDenied
        back = access.url("overview_changelist")
        try:
            name = status.channel_named(database(), typed[: 2 * MAX_NAME_LENGTH])
        except UnknownChannel as error:
            messages.error(request, str(error))
            return HttpResponseRedirect(back)
        if not access.may_view_channel(name):
            raise PermissionDenied
        return confirm(self, access, action, [PausedChannel(channel=name)], back=back)


def _message_context(access: Access, figures: status.Status) -> dict[str, Any]:
    """Return the context for the parts of the page that are about messages."""
    url = partial(access.url, "message_changelist")
    queues = [queue for queue in figures.actor_types if access.may_view_type(queue.name)]
    return {
        "messages_url": url(),
        "dead_messages_url": url(status="dead"),
        "dead_messages": sum((queue.dead for queue in queues), status.Count()),
        "unrunnable": [
            _unrunnable_notice(unrunnable, url)
            for unrunnable in figures.unrunnable
            if access.may_view_type(unrunnable.actor_type, unrunnable.operation)
        ],
        "actor_types": [_queue_row(queue, partial(url, actor_type=queue.name)) for queue in queues],
    }


def _unrunnable_notice(unrunnable: status.UnrunnableMessages, url: ListUrl) -> dict[str, object]:
    rows = url(
        actor_type=unrunnable.actor_type, operation=unrunnable.operation, status="unfinished"
    )
    return {"messages": unrunnable, "count": linked_count(unrunnable.count, rows)}


def _delivery_context(access: Access, figures: status.Status) -> dict[str, Any]:
    """Return the context for the parts of the page that are about deliveries."""
    url = partial(access.url, "delivery_changelist")
    db, queues = database(), [q for q in figures.channels if access.may_view_channel(q.name)]
    return {
        "deliveries_url": url(),
        "dead_deliveries_url": url(status="dead"),
        "dead_deliveries": sum((queue.dead for queue in queues), status.Count()),
        "channels": [_channel_row(access, q, partial(url, channel=q.name)) for q in queues],
        "waits": [
            _reason_row(access, reason, partial(url, channel=reason.channel))
            for reason in status.waiting_reasons(db, queues, MAX_COUNTED)
        ],
        "tasks": [
            _task_row(task, partial(url, channel=task.channel, recipient=task.function))
            for task in status.task_functions(db, queues, MAX_COUNTED)
        ],
    }


def _queue_row(queue: status.QueueFigures, url: ListUrl) -> dict[str, Any]:
    cells = [
        linked_count(queue.backlog, url(status="backlog")),
        "-" if queue.oldest_wait is None else status.in_words(queue.oldest_wait),
        linked_count(queue.scheduled, url(status="not_due")),
        linked_count(queue.retrying, url(status="retrying"), alarming=True),
        linked_count(queue.dead, url(status="dead"), alarming=True),
    ]
    return {"queue": queue, "url": url(), "cells": cells}


def _channel_row(access: Access, queue: status.ChannelFigures, url: ListUrl) -> dict[str, object]:
    row = _queue_row(queue, url) | {
        "in_flight": linked_count(queue.in_flight, url(status="claimed")),
        "overrunning": _overrunning(queue.overrunning, url),
    }
    action = RESUME_CHANNEL if queue.paused_at else PAUSE_CHANNEL
    if access.may(action.name, PausedChannel(channel=queue.name)):
        confirming = access.url(f"overview_{action.verb}", channel=queue.name)
        row["button"] = {"label": action.label, "url": confirming}
    if queue.paused_at:
        pause = PausedChannel(channel=queue.name, paused_at=queue.paused_at)
        row["paused_by"] = history.who_paused(pause)
    return row


def _overrunning(count: status.Count, url: ListUrl) -> object:
    """Return a badge that links to the overrunning sends, or None if none was found."""
    if not count:
        return None
    link = linked_count(count, url(status="overrunning"))
    return display.badge("overrunning", format_html(gettext("Overrunning: {count}"), count=link))


def _reason_row(access: Access, reason: status.Reason, url: ListUrl) -> dict[str, object]:
    heads = [
        {
            "head": head,
            "held": linked_count(head.held, url(status="held", order_key=head.order_key)),
            "url": access.url("delivery_change", head.delivery_id),
            "key": display.exact(head.order_key, display.MAX_IN_TABLE),
            "status": related.status(Delivery(status=head.status)),
        }
        for head in (reason.heads if isinstance(reason, status.HeldInOrder) else ())
    ]
    causes = [
        {
            "function": cause.function and display.dotted(cause.function),
            "count": linked_count(cause.count, url(status="cannot_run", recipient=cause.function))
            if cause.function
            else None,
            "url": access.url("delivery_change", cause.delivery_id),
            "cause": display.shortened(cause.cause, 300),
        }
        for cause in (reason.causes if isinstance(reason, status.CannotRun) else ())
    ]
    words: object = reason
    if isinstance(reason, status.HeldInOrder | status.BetweenAttempts | status.CannotRun):
        status_filter = _STATUS_FILTER_OF_REASON[reason.reason]
        # The number in the reason's translated sentence becomes a link.
        before, _count, after = str(reason).partition(str(reason.count))
        words = format_html(
            "{}{}{}", before, linked_count(reason.count, url(status=status_filter)), after
        )
    return {
        "reason": reason,
        "words": words,
        "url": url(status="pending"),
        "heads": heads,
        "causes": causes,
    }


def _task_row(task: status.TaskFigures, url: ListUrl) -> dict[str, object]:
    cells = [
        linked_count(getattr(task, name), url(status=name), alarming=name == "dead")
        for name in ("pending", "in_flight", "success", "dead")
    ]
    return {
        "task": task,
        "function": display.dotted(task.function),
        "url": url(),
        "cells": cells,
        "overrunning": _overrunning(task.overrunning, url),
    }


def _worker_table(access: Access, figures: status.Status) -> display.Table:
    may_view_type, may_view_channel = cache(access.may_view_type), cache(access.may_view_channel)
    stopping = display.badge("paused", gettext("Stopping"))
    rows = [
        (
            format_html("{} {}", display.exact(worker.name), stopping if worker.stopping else ""),
            status.ago(worker.heartbeat_age),
            display.moment(worker.started_at),
            display.shortened(", ".join(filter(may_view_type, worker.actor_types)), 120) or None,
            display.shortened(", ".join(filter(may_view_channel, worker.channels)), 120) or None,
        )
        for worker in figures.workers
    ]
    headings = _("Name"), _("Last heartbeat"), _("Started"), _("Actor types"), _("Channels")
    return display.Table(str(_("Live workers")), [*map(str, headings)], rows)


def _schedule_table(access: Access, queues: Sequence[ChannelFigures]) -> Table:
    """Return the table of the schedules whose messages or tasks the user may view."""
    # A schedule does not say which queue its task goes to, so the user must be allowed every queue.
    may_view_tasks = access.may("view_delivery") and all(
        access.may_view_channel(queue.name) for queue in queues if status.holds_tasks(queue.name)
    )

    def url_if_allowed(schedule: ScheduleStatus) -> str | None:
        """Return the URL of the list of a schedule's runs, or None to hide the schedule."""
        if "task" in schedule.target:
            url = access.url("delivery_changelist", recipient=schedule.target["task"])
            return url if may_view_tasks else None
        row = Message(**schedule.target)
        url = access.url("message_changelist", **schedule.target)
        return url if access.may("view_message") and access.may_view(row) else None

    unserved = display.badge("paused", gettext("No live worker has it"))
    rows = [
        (
            format_html("{} {}", display.exact(each.name), "" if each.live else unserved),
            format_html('<a href="{}">{}</a>', url, display.dotted(each.runs))
            if url
            else each.runs,
            each.when,
            display.moment_and_age(each.last_run_at),
            display.moment_and_age(each.next_run_at),
        )
        for each in schedules(database())
        if (url := url_if_allowed(each)) is not None
    ]
    headings = (
        gettext("Name"),
        gettext("Runs"),
        gettext("When"),
        gettext("Last run"),
        gettext("Next run"),
    )
    return Table(gettext("Schedules"), headings, rows)
