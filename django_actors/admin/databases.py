"""Which database an admin page is about.

Links and forms name the database, so two tabs cannot be taken for each other. The session only
remembers the last database, for the menu's links. A tenant's request keeps to the tenant's own.
"""

from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest

from django_actors.admin import tenants
from django_actors.authorization import may_administer
from django_actors.conf import settings
from django_actors.routing import write_alias

PARAMETER = "database"

_REMEMBERED = "django_actors.database"
_VIEWS = "view_message", "view_delivery", "view_instance"


def has_several() -> bool:
    return len(settings.DATABASES) > 1


def named(alias: str) -> dict[str, str]:
    """What a link or a form adds."""
    return {PARAMETER: alias} if has_several() else {}


def switchable(request: HttpRequest) -> list[str]:
    """Return the databases that the user may switch between. A tenant has no switch."""
    return [] if tenants.own_database() else _visible(request)


def _visible(request: HttpRequest) -> list[str]:
    return [
        alias
        for alias in settings.DATABASES
        if any(may_administer(action, request.user, alias) for action in _VIEWS)
    ]


def alias_of(request: HttpRequest) -> str:
    if _REMEMBERED not in vars(request):
        vars(request)[_REMEMBERED] = tenants.own_database() or _usual(request)
    return str(vars(request)[_REMEMBERED])


def _usual(request: HttpRequest) -> str:
    if not settings.DATABASES:
        return write_alias()
    allowed = _visible(request) or settings.DATABASES
    preferred = getattr(request, "session", {}).get(_REMEMBERED), write_alias()
    return next((str(alias) for alias in preferred if alias in allowed), allowed[0])


def choose(request: HttpRequest) -> str:
    """Return the database for one of the library's own pages, or refuse the request."""
    if tenants.shares_tables():
        raise PermissionDenied("These pages show every tenant's work. Open them outside a tenant.")
    asked = request.POST.get(PARAMETER, request.GET.get(PARAMETER))
    if own := tenants.own_database():
        # An unknown alias gets the same answer, because an alias may be another tenant's name.
        if asked not in (None, own):
            raise PermissionDenied("A tenant's admin shows only that tenant's database.")
        vars(request)[_REMEMBERED] = own
    elif has_several() and asked is not None:
        if asked not in settings.DATABASES:
            raise Http404("There is no such database.")
        vars(request)[_REMEMBERED] = asked
        if request.session.get(_REMEMBERED) != asked:
            request.session[_REMEMBERED] = asked
    return alias_of(request)
