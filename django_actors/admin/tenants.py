"""Which tenant an admin request belongs to, so that the admin shows nothing of another tenant."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

from django.db import connections, router

from django_actors import carried
from django_actors.models import Message
from django_actors.routing import current_database


def shares_tables() -> bool:
    """Return True inside a tenant whose rows are in the same tables as other tenants' rows.

    The library's pages are refused there. Counts, workers, channels and schedules span all
    tenants, so no filter on rows would be enough.
    """
    return bool(carried.capture().isolated_by)


def own_database() -> str | None:
    """Return the database that a middleware or a router has chosen for the current request."""
    return current_database() or _routed_for_this_request()


def _routed_for_this_request() -> str | None:
    """Return the routers' choice, unless the routers would make the same choice for anyone."""
    alias = _ask_routers()
    # A router that changes its answer within one request is not following a tenant.
    if alias is None or alias != _ask_routers():
        return None
    # A new thread with an empty context has none of the places where a middleware keeps a tenant.
    with ThreadPoolExecutor(max_workers=1) as thread:
        usual = thread.submit(Context().run, _ask_routers_outside_a_request).result()
    return None if alias == usual else alias


def _ask_routers_outside_a_request() -> str | None:
    try:
        return _ask_routers()
    except Exception:
        # A router may insist on a tenant.
        return None
    finally:
        connections.close_all()


def _ask_routers() -> str | None:
    """Like `router.db_for_write`, which does not tell "no opinion" from the default database."""
    routers = (each for each in router.routers if hasattr(each, "db_for_write"))
    return next(filter(None, (each.db_for_write(Message) for each in routers)), None)
