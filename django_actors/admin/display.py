"""Turn stored values and counts into HTML for the admin's pages.

Stored text may come from anyone and be of any size. So the functions that return HTML escape their
text, and cut long values short. Most return None for a missing value, which `facts` then leaves
out.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Model
from django.utils import dateformat, timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from django_actors.codec import masked
from django_actors.models import Delivery
from django_actors.operating.criteria import Period
from django_actors.operating.status import (
    Count,
    ThroughputInterval,
    from_now,
    in_words,
    task_function,
)
from django_actors.timing import clock

#: The most characters of a value that a row's own page shows.
MAX_PRINTED = 20_000
#: The most characters of a value that a table's cell shows.
MAX_IN_TABLE = 60


def shortened(text: str, limit: int = MAX_IN_TABLE) -> str:
    """Return the text, cut to `limit` characters with an ellipsis. The result is not escaped."""
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def name_of(row: Model) -> str:
    """Return a row's name for a title or a notice, not escaped. A task's name has its function."""
    if isinstance(row, Delivery) and (function := task_function(row.channel, row.recipient)):
        return f"{function} {row.delivery_id}"
    return str(row)


def exact(text: str | None, limit: int = MAX_PRINTED) -> SafeString | None:
    """Return an id or a key as HTML, in a form that cannot be mistaken for a different one.

    A text with spaces or quotes at its ends, or with unprintable characters, is shown as its
    `repr()`.
    """
    if not text:
        return None
    plain = text == text.strip(" '\"") and text.isprintable()
    shown = shortened(text if plain else repr(text), limit)
    return format_html('<bdi class="actors-exact">{}</bdi>', shown)


def dotted(path: str) -> SafeString:
    """Return a dotted path as HTML that a narrow screen can break before each dot."""
    first, *others = path.split(".")
    return format_html("{}{}", first, format_html_join("", "<wbr>.{}", zip(others)))


def text_block(text: str | None) -> SafeString | None:
    """Return a text as a `<pre>` block, with a note if the text was cut short."""
    if not text:
        return None
    block = format_html('<pre dir="ltr">{}</pre>', text[:MAX_PRINTED])
    if len(text) <= MAX_PRINTED:
        return block
    note = _("Only the first %(limit)s characters are shown.") % {"limit": f"{MAX_PRINTED:,}"}
    return format_html('{}<p class="actors-note">{}</p>', block, note)


def json_block(value: Any) -> SafeString | None:
    """Return a JSON value as an indented `<pre>` block, with its secrets masked."""
    return text_block(json_text(value, MAX_PRINTED, indent=2))


def json_text(value: Any, limit: int, indent: int | None = None) -> str:
    """Return a value as JSON with its secrets masked, stopping soon after `limit` characters.

    The encoding stops early because a deeply nested value, once indented, is many times its stored
    size.
    """
    parts, length = [], 0
    for part in json.JSONEncoder(ensure_ascii=False, indent=indent).iterencode(masked(value)):
        parts.append(part)
        length += len(part)
        if length > limit:
            break
    return "".join(parts)


def badge(status: str, label: object) -> SafeString:
    """Return a label in the colour that the stylesheet has for a status."""
    return format_html('<span class="actors-status actors-{}">{}</span>', status, label)


def local(when: datetime) -> datetime:
    """Return a time in the current time zone. A naive time is local already."""
    return timezone.localtime(when) if timezone.is_aware(when) else when


def moment(when: datetime | None) -> SafeString | None:
    """Return a local time as HTML, exact to the second so that it can be compared with a log."""
    if when is None:
        return None
    instant = clock.utc(when).isoformat()
    shown = dateformat.format(local(when), "Y-m-d H:i:s")
    return format_html('<time datetime="{0}" title="{0}">{1}</time>', instant, shown)


def moment_and_age(when: datetime | None) -> SafeString | None:
    """Return a time as HTML, followed by how long ago or how far ahead it is."""
    if when is None:
        return None
    return format_html('{} <span class="actors-note">{}</span>', moment(when), from_now(when))


def between(start: datetime, end: datetime | None) -> str | None:
    """Return the time from `start` to `end` in words, or None if there is no end."""
    return in_words(clock.utc(end) - clock.utc(start)) if end else None


def facts(*pairs: tuple[object, object]) -> list[tuple[object, object]]:
    """Return the (label, value) pairs whose value is not None, for the template `facts.html`."""
    return [(label, value) for label, value in pairs if value is not None]


#: A function that returns a list's URL. Its keyword arguments are added to the list's filters.
ListUrl = Callable[..., str]


def linked_count(count: Count, url: str, *, alarming: bool = False) -> object:
    """Return a count as a link to the list of the rows that were counted.

    A zero is linked only if counting stopped early, so that there may be rows after all. An
    `alarming` count is highlighted unless it is zero.
    """
    if not (url and (count or count.capped)):
        return str(count)
    tone = " actors-alarm" if alarming and count else ""
    return format_html('<a class="actors-figure{}" href="{}">{}</a>', tone, url, count)


#: In SVG units: the distance from one bar to the next, and the height of the tallest bar.
_BAR_STEP = 10
_BAR_HEIGHT = 40


def bar_chart(
    title: object,
    intervals: Sequence[ThroughputInterval],
    count: Callable[[ThroughputInterval], Count],
    url: ListUrl,
    status: str,
) -> dict[str, Any]:
    """Return the context from which the overview's template draws one throughput chart in SVG.

    `count` picks the chart's figure from an interval. Each bar links to the list of the work with
    that `status` which finished in the bar's interval.
    """
    counts = [count(interval) for interval in intervals]
    tallest = max(1, *(each.value + each.estimated_rest for each in counts))
    bars = []
    for number, (interval, each) in enumerate(zip(intervals, counts, strict=True)):
        # The height is rounded up, so that a count of 1 still shows beside a count of thousands.
        height = math.ceil(_BAR_HEIGHT * (each.value + each.estimated_rest) / tallest)
        start = f"{local(interval.start):%H:%M}"
        bars.append(
            {
                "x": number * _BAR_STEP,
                "y": _BAR_HEIGHT - height,
                "height": height,
                "at": start,
                "count": each,
                "url": url(status=status, finished=str(Period(interval.start, interval.end))),
            }
        )
    whole = url(status=status, finished=str(Period(intervals[0].start, intervals[-1].end)))
    return {
        "title": title,
        "tone": status,
        "bars": bars,
        "total": linked_count(sum(counts, Count()), whole),
        "view_box": f"0 0 {len(bars) * _BAR_STEP - 1} {_BAR_HEIGHT}",
    }


@dataclass(frozen=True, slots=True)
class Table:
    """A table for the template `tables.html`. `is_cut_short` says that there are more rows."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    is_cut_short: bool = False

    @property
    def labelled_rows(self) -> list[list[tuple[str, object]]]:
        """Pair each cell with its heading, which a narrow screen shows beside the cell."""
        return [list(zip(self.headings, row, strict=True)) for row in self.rows]
