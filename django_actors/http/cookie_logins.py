"""Let open streams notice a logout when the project's sessions are signed cookies.

A *stream* is a response of `WatchView` that stays open, and `logins.py` ends it when its user logs
out. Usually a logout deletes the session on the server. With signed cookies it only deletes the
browser's cookie, which an open stream never sees. So in a project that has both signed-cookie
sessions and live queries, each login gets an id, and a logout stores that id in the `Logout` table.
`apps.py` connects the two signal receivers.
"""

from collections.abc import Collection
from datetime import timedelta
from hashlib import sha256
from typing import Any
from uuid import UUID, uuid4

from django.conf import settings as django_settings
from django.contrib.auth import HASH_SESSION_KEY, SESSION_KEY
from django.contrib.sessions.backends import signed_cookies
from django.db import Error, transaction
from django.http import HttpRequest

from django_actors.conf import settings
from django_actors.db import database, write_alias
from django_actors.logs import logger
from django_actors.models.housekeeping import Logout
from django_actors.registry import actor_types
from django_actors.timing import clock

#: The session key that holds the login's id.
_LOGIN_ID = "_actors_login"
#: The most expired `Logout` rows that one logout deletes.
_PRUNED_AT_ONCE = 100


def is_signed_cookie(session: object) -> bool:
    return isinstance(session, signed_cookies.SessionStore)


def login_id(session: Any) -> UUID | None:
    """Return the id of the session's login, or None if nobody is logged in."""
    if SESSION_KEY not in session:
        return None
    # A session may lack the id, if it began before the project had live queries. All such sessions
    # of one user count as one login.
    name = session.get(_LOGIN_ID) or f"{session[SESSION_KEY]} {session.get(HASH_SESSION_KEY)}"
    # The version bits are set because MariaDB refuses some other bit patterns in a UUID column.
    return UUID(bytes=sha256(name.encode()).digest()[:16], version=4)


def logouts_alias() -> str:
    """Return the one database that stores logouts. A login may have streams on several."""
    return settings.DATABASES[0] if settings.DATABASES else write_alias()


def logged_out(alias: str, logins: Collection[UUID]) -> dict[UUID, bool]:
    """Return a dictionary that maps each of these logins that has ended to True."""
    rows = Logout.objects.using(alias).filter(login__in=logins)
    return dict.fromkeys(rows.values_list("login", flat=True), True)


def on_login(request: HttpRequest | None = None, **details: object) -> None:
    """Give a new login its id. This receives Django's `user_logged_in`.

    Logging in as another user ends the browser's earlier login without `user_logged_out`, so that
    logout is stored here.
    """
    if request is not None and (session := _session_to_track(request)) is not None:
        cookies = getattr(request, "COOKIES", {})
        earlier = type(session)(cookies.get(django_settings.SESSION_COOKIE_NAME))
        if earlier.get(SESSION_KEY) != session.get(SESSION_KEY):
            _store_logout(earlier)
        session.setdefault(_LOGIN_ID, uuid4().hex)


def on_logout(request: HttpRequest | None = None, **details: object) -> None:
    """Store the logout. This receives Django's `user_logged_out`."""
    if (session := _session_to_track(request)) is not None:
        _store_logout(session)


def _session_to_track(request: HttpRequest | None) -> Any:
    """Return the request's session if it is a signed cookie and any query is live, or else None."""
    session = getattr(request, "session", None)
    can_stream = is_signed_cookie(session) and any(kind.is_live for kind in actor_types.values())
    return session if can_stream else None


def _store_logout(session: Any) -> None:
    """Record that the session's login has ended, and delete some records that have expired."""
    if (login := login_id(session)) is None:
        return
    db = database(logouts_alias())
    rows = Logout.objects.on(db)
    try:
        now, age = clock.now(db), timedelta(seconds=session.get_session_cookie_age())
        # A logout this old is no longer needed, because Django itself refuses its cookie.
        old = rows.filter(created_at__lt=clock.now_for_deleting(db) - age)
        with transaction.atomic(using=db.alias):
            rows.create(login=login, created_at=now)
            if ids := list(old.values_list("pk", flat=True)[:_PRUNED_AT_ONCE]):
                rows.filter(pk__in=ids).delete()
    except Error:
        # Raising would leave the user logged in.
        logger.exception("A logout could not be stored, so its streams last until their max_age.")
