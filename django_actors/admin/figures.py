"""A count on the overview, with the link that lists exactly the rows that it counted."""

from collections.abc import Callable

from django.utils.html import format_html

from django_actors.operating.status import Count

#: Gives the address of a list, with these further filters.
ListUrl = Callable[..., str]


def figure(count: Count, url: str, *, alarming: bool = False) -> object:
    """A zero is linked only where counting stopped early, and so there may be rows."""
    if not (url and (count or count.capped)):
        return str(count)
    tone = " actors-alarm" if alarming and count else ""
    return format_html('<a class="actors-figure{}" href="{}">{}</a>', tone, url, count)
