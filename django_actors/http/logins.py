"""Check that the user of an open stream is still logged in, and bring its request up to date.

A *stream* is a response of `WatchView` (`watch.py`), which stays open and sends a live query's new
result whenever the actor changes. Django authenticated the request only once, so the stream must
notice by itself a logout, a changed password or a deactivated user. Its `Login` checks for these
only when the actor has changed, and at most twice a second.

A change wakes all the streams of an actor together. So that they do not each query the database,
the streams first announce their rows to a `SharedReads`. The first stream to be checked then reads
all the announced sessions in one statement and all the users in another, and the other streams find
their rows ready.
"""

import threading
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from django.contrib import auth
from django.contrib.sessions.backends import cached_db, db
from django.core.exceptions import PermissionDenied
from django.db import router
from django.db.models import Model
from django.http import HttpRequest
from django.utils import timezone
from django.utils.functional import LazyObject, empty

from django_actors.http import cookie_logins
from django_actors.tenant_schemas import current_schemas

#: The session keys in which Django keeps who is logged in.
_LOGIN_KEYS = auth.SESSION_KEY, auth.BACKEND_SESSION_KEY, auth.HASH_SESSION_KEY
#: Where Django's `ModelBackend` keeps a user's permissions.
_PERMISSION_CACHES = "_perm_cache", "_user_perm_cache", "_group_perm_cache"

#: For how many seconds a value that has been read counts as current.
_FRESH_SECONDS = 0.5
#: The most keys in one statement. A process serves about this many streams in `_FRESH_SECONDS`, so
#: more values would be out of date before their streams used them.
_KEYS_PER_STATEMENT = 200

#: A function that reads the rows with the given keys in one statement, and returns them by key.
ReadMany = Callable[[Collection[Any]], Mapping[Any, Any]]

#: The readers that some stream is using, by their table and tenant.
_readers: WeakValueDictionary[Hashable, "SharedReads"] = WeakValueDictionary()


def _shared_reader(source: Hashable, read_many: ReadMany) -> "SharedReads":
    """Return the reader that all streams of the current tenant share for the table `source`."""
    schemas = tuple((alias, each.schema_name) for alias, (each, _) in current_schemas().items())
    return _readers.setdefault((source, schemas), SharedReads(read_many))


class SharedReads:
    """Reads one table's rows for many streams at once, and caches each for `_FRESH_SECONDS`."""

    def __init__(self, read_many: ReadMany) -> None:
        self._read_many = read_many
        self._lock = threading.Lock()
        #: The announced keys, as a set that keeps the order in which their streams were woken.
        self._expected: dict[Hashable, None] = {}
        #: By key: the `time.monotonic()` of the read, and the value, or None if there is no row.
        self._values: dict[Hashable, tuple[float, Any]] = {}

    def expect(self, key: Hashable) -> None:
        """Say that `get` will soon be asked for the key. This never blocks."""
        self._expected[key] = None

    def forget(self, key: Hashable) -> None:
        """Withdraw a key that `expect` announced.

        Reading the key for another stream does not withdraw the key, because the value may be out
        of date by the time that its own stream asks.
        """
        self._expected.pop(key, None)

    def get(self, key: Hashable) -> tuple[float, Any]:
        """Return when the key's row was read, and its value or None.

        If the cached value is too old, this reads the row again, together with the announced rows.
        """
        with self._lock:
            now = time.monotonic()
            cutoff = now - _FRESH_SECONDS
            read_at, _ = self._values.get(key, (cutoff, None))
            if read_at <= cutoff:
                fresh = {k: (at, value) for k, (at, value) in self._values.items() if at > cutoff}
                others = (other for other in self._expected.copy() if other not in fresh)
                keys = {key, *islice(others, _KEYS_PER_STATEMENT - 1)}
                found = self._read_many(keys)
                self._values = fresh | {each: (now, found.get(each)) for each in keys}
            return self._values[key]


class _SharedRow(NamedTuple):
    """One row that a stream's checks read: the shared reader of its table, and its key."""

    reader: SharedReads
    key: Hashable


class Login:
    """Checks the session and the user of one stream's request, if the view has used them.

    `checked_at` is the `time.monotonic()` of the request's start, which counts as the first check.
    """

    def __init__(self, request: HttpRequest, checked_at: float) -> None:
        self._request: Any = request
        #: The time at which the login was last known to hold. A check may use cached rows, so this
        #: is the time of that check's oldest read.
        self._checked_at = checked_at
        self._oldest_read = checked_at
        #: The rows that a check reads. `_session_row` and `_user_row` add to them.
        self._rows: set[_SharedRow] = set()
        session, user = self._session(), self._user()
        if session is not None:
            self._session_row(session)
        #: The user's row as last read. Middleware or a view may have changed `request.user` since
        #: Django loaded the user, so only a second reading tells what the database holds.
        self._stored_user: Any = None
        if _is_stored(user):
            self._user_row(user)
            self._stored_user = _read_user(user)

    def expect_check(self) -> None:
        """Have the next shared read include this stream's rows. An event loop may call this."""
        for row in tuple(self._rows):
            row.reader.expect(row.key)

    def check(self) -> bool:
        """Raise `PermissionDenied` if the login has ended, and else update the request.

        Return False, without reading anything, if the previous check is still recent enough.
        """
        for row in tuple(self._rows):
            row.reader.forget(row.key)
        now = time.monotonic()
        if now < self._checked_at + _FRESH_SECONDS:
            return False
        self._oldest_read = now
        session, user = self._session(), self._user()
        if session is not None:
            self._check_session(session)
        if user is not None:
            self._check_user(user, session or {})
        self._checked_at = self._oldest_read
        return True

    def _session(self) -> Any:
        """Return the session, unless nothing has looked at `request.session`."""
        session = getattr(self._request, "session", None)
        return session if getattr(session, "accessed", False) else None

    def _user(self) -> Any:
        """Return the logged-in user, unless nothing has looked at `request.user`."""
        user = getattr(self._request, "user", None)
        is_unread = isinstance(user, LazyObject) and user._wrapped is empty
        return user if not is_unread and getattr(user, "is_authenticated", False) else None

    def _row(self, source: Hashable, read_many: ReadMany, key: Hashable) -> _SharedRow:
        """Return a row of the table `source`, and remember it for `expect_check`."""
        row = _SharedRow(_shared_reader(source, read_many), key)
        self._rows.add(row)
        return row

    def _read(self, row: _SharedRow) -> Any:
        read_at, value = row.reader.get(row.key)
        self._oldest_read = min(self._oldest_read, read_at)
        return value

    def _session_row(self, session: Any) -> _SharedRow | None:
        """Return the row that would show a logout, or None if this kind of session has no row."""
        if cookie_logins.is_signed_cookie(session):
            alias, login = cookie_logins.logouts_alias(), cookie_logins.login_id(session)
            read = partial(cookie_logins.logged_out, alias)
            return self._row(("logouts", alias), read, login) if login else None
        if type(session) in (db.SessionStore, cached_db.SessionStore) and session.session_key:
            alias = router.db_for_read(session.model)
            read_sessions = partial(_read_sessions, session.model, alias)
            return self._row((session.model, alias), read_sessions, session.session_key)
        return None

    def _user_row(self, user: Any) -> _SharedRow:
        model, alias = user._meta.model, user._state.db
        return self._row((model, alias), partial(_read_users, model, alias), user.pk)

    def _check_session(self, session: Any) -> None:
        """Raise if the session has ended or has another login, and else refresh its data."""
        row = self._session_row(session)
        if cookie_logins.is_signed_cookie(session):
            has_logged_out = row is not None and self._read(row)
            _require(not has_logged_out)
        elif session.session_key:
            if row:
                stored = session.decode(text) if (text := self._read(row)) else {}
            else:
                # Any other session engine is asked through its own store, for each stream.
                stored = dict(type(session)(session.session_key).items())
            _require(all(stored.get(key) == session.get(key) for key in _LOGIN_KEYS))
            # All the data is refreshed, because a project may keep a login of its own there.
            session.clear()
            session.update(stored)

    def _check_user(self, user: Any, session: Any) -> None:
        """Raise if the user may no longer log in or has a new password, and else refresh the user.

        The request's user need not be the session's: middleware may have set it from a token, or
        to impersonate someone. Both users are checked.
        """
        backend_path, user_id = session.get(auth.BACKEND_SESSION_KEY), session.get(auth.SESSION_KEY)
        backend = auth.load_backend(backend_path) if backend_path and user_id is not None else None
        current = self._current_user(user) if _is_stored(user) else None
        is_sessions_user = current is not None and user._meta.pk.value_to_string(user) == user_id
        if current is not None:
            _require(_password_hash(current) == _password_hash(user))
        if backend is not None:
            self._check_backend(backend, session, current if is_sessions_user else None)
        if current is not None:
            if not is_sessions_user:
                # No backend has checked this user, so refuse one who has become inactive.
                _require(getattr(current, "is_active", True) or not user.is_active)
            _refresh_user(user, self._stored_user, current)
            self._stored_user = current

    def _current_user(self, user: Any) -> Any:
        """Return the user's row as it is now, and raise `PermissionDenied` if it is gone."""
        # The shared read may have run in another stream's request, where a custom manager hid this
        # user. So a user who is missing there is read again in this request.
        found = self._read(self._user_row(user)) or _read_user(user)
        _require(found is not None)
        return found

    def _check_backend(self, backend: Any, session: Any, current: Any) -> None:
        """Repeat the checks of `auth.get_user`. Calling that function could write the session.

        `current` is the session's user if that row has just been read, which may save a query.
        """
        from django.contrib.auth.backends import ModelBackend

        if current is not None and type(backend).get_user is ModelBackend.get_user:
            _require(backend.user_can_authenticate(current))
            return
        found = backend.get_user(
            auth.get_user_model()._meta.pk.to_python(session[auth.SESSION_KEY])
        )
        _require(found is not None)
        _require(_password_hash(found) in (None, session.get(auth.HASH_SESSION_KEY)))


def _require(holds: object) -> None:
    """Raise `PermissionDenied` unless the condition holds."""
    if not holds:
        raise PermissionDenied("The login of this stream has ended.")


def _is_stored(user: Any) -> bool:
    """Return whether the user has a row. A user that was made from a token may have none."""
    return isinstance(user, Model) and not user._state.adding


def _password_hash(user: Any) -> str | None:
    return user.get_session_auth_hash() if hasattr(user, "get_session_auth_hash") else None


def _read_sessions(model: Any, alias: str, keys: Collection[str]) -> dict[str, str]:
    """Return the encoded data of each of these sessions that exists and has not expired."""
    rows = model.objects.using(alias).filter(session_key__in=keys, expire_date__gt=timezone.now())
    return dict(rows.values_list("session_key", "session_data"))


def _read_users(model: Any, alias: str, pks: Collection[Any]) -> dict[Any, Any]:
    return {user.pk: user for user in model._default_manager.using(alias).filter(pk__in=pks)}


def _read_user(user: Any) -> Any:
    return _read_users(user._meta.model, user._state.db, [user.pk]).get(user.pk)


def _refresh_user(user: Any, earlier: Any, current: Any) -> None:
    """Copy to the request's user each field that differs between two readings of the row.

    The other fields and attributes keep what middleware or the view has given them. Cached
    related objects and permissions are dropped, so that they are read again.
    """
    for name in (field.attname for field in current._meta.concrete_fields):
        is_deferred = name not in vars(current)
        if not is_deferred and (earlier is None or vars(earlier).get(name) != vars(current)[name]):
            setattr(user, name, vars(current)[name])
    user._state.fields_cache.clear()
    for name in _PERMISSION_CACHES:
        if hasattr(user, name):
            delattr(user, name)
