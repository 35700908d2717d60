"""Which database an admin page is about.

Links and forms name it, so two tabs cannot be taken for each other. The session only remembers the
last one, for the menu's links.
"""

from django.http import Http404, HttpRequest

from django_actors.authorization import may_administer
from django_actors.conf import settings
from django_actors.placement import write_alias

PARAMETER = "database"

_REMEMBERED = "django_actors.database"
_VIEWS = "view_message", "view_delivery", "view_instance"


def has_several() -> bool:
    return len(settings.DATABASES) > 1


def named(alias: str) -> dict[str, str]:
    """What a link or a form adds."""
    return {PARAMETER: alias} if has_several() else {}


def visible(request: HttpRequest) -> list[str]:
    return [
        alias
        for alias in settings.DATABASES
        if any(may_administer(action, request.user, alias) for action in _VIEWS)
    ]


def alias_of(request: HttpRequest) -> str:
    if _REMEMBERED not in vars(request):
        vars(request)[_REMEMBERED] = _usual(request)
    return str(vars(request)[_REMEMBERED])


def _usual(request: HttpRequest) -> str:
    if not settings.DATABASES:
        return write_alias()
    allowed = visible(request) or settings.DATABASES
    preferred = getattr(request, "session", {}).get(_REMEMBERED), write_alias()
    return next((str(alias) for alias in preferred if alias in allowed), allowed[0])


def choose(request: HttpRequest) -> str:
    """For one of the library's own pages."""
    asked = request.POST.get(PARAMETER, request.GET.get(PARAMETER))
    if has_several() and asked is not None:
        if asked not in settings.DATABASES:
            raise Http404("There is no such database.")
        vars(request)[_REMEMBERED] = asked
        if request.session.get(_REMEMBERED) != asked:
            request.session[_REMEMBERED] = asked
    return alias_of(request)
