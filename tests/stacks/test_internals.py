"""The undocumented parts of other packages that the library leans on, and life without them."""

import argparse
import socket
import sys
from contextlib import contextmanager
from http.client import NotConnected
from pathlib import Path
from unittest import mock

import pytest
from django.conf import settings
from django.contrib.admin import AdminSite
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand
from django.db import connection, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import DateTimeField, F
from django.db.models.expressions import Col, TemporalSubtraction
from django.db.models.functions import Now, TruncDay
from django.db.models.functions.datetime import TruncBase
from django.test import override_settings
from django.test import utils as test_utils
from django.utils import autoreload
from django.utils.functional import SimpleLazyObject, empty

from django_actors.channels.webhook.exchange import _Pinned
from django_actors.exceptions import Unauthorized
from django_actors.http.logins import _PERMISSION_CACHES
from django_actors.models import Delivery, Message
from tests.testapp.actors import Cart, Journal

pytestmark = pytest.mark.django_db(transaction=True)


def test_django_keeps_its_transactions_as_the_library_expects():
    wrapper = connections["default"]
    with transaction.atomic():
        callbacks, made = wrapper.run_on_commit, wrapper.savepoint_state
        assert (wrapper.commit_on_exit, wrapper.savepoint_ids) == (True, [])
        with transaction.atomic():
            transaction.on_commit(int, robust=True)
            assert callbacks == [({*wrapper.savepoint_ids}, int, True)]
            assert wrapper.savepoint_state == made + 1
            transaction.set_rollback(True)
            assert wrapper.needs_rollback
    assert wrapper.run_on_commit is not callbacks
    assert vars(wrapper)["connection"] is wrapper.connection


@pytest.mark.parametrize("name", ["run_on_commit", "errors_occurred", "closed_in_transaction"])
def test_a_django_without_one_of_those_is_refused_before_anything_is_stored(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(vars(connections["default"]), name)
        patch.delitem(vars(connections["default"]), "actors_database", raising=False)
        with pytest.raises(ImproperlyConfigured, match=name):
            Cart.ref("c").add("tea")
    assert not Message.objects.exists()


def test_django_asks_a_field_for_its_column_and_a_function_for_its_vendors_sql():
    query = Delivery.objects.filter(payload__isnull=True).values("created_at__hour").query
    column = query.where.children[0].lhs
    assert (isinstance(column, Col), type(column) is Col) == (True, False)
    assert isinstance(Delivery._meta.get_field("created_at"), DateTimeField)
    assert "json" not in str(query).lower()


def test_django_has_one_class_for_subtracting_times_and_one_for_truncating_them():
    query = Delivery.objects.annotate(age=Now() - F("created_at"), day=TruncDay("created_at")).query
    age, day = query.annotations["age"], query.annotations["day"]
    assert type(age) is TemporalSubtraction
    assert [age.lhs, age.rhs] == age.get_source_expressions()
    assert isinstance(day, TruncBase)
    assert isinstance(day.output_field, DateTimeField)


@contextmanager
def spying_on(method):
    """Record the calls of a method that is replaced on the connection, as the library does."""
    wrapper = connections["default"]
    wrapper.ensure_connection()
    with mock.patch.object(wrapper, method, wraps=getattr(wrapper, method)) as spy:
        yield spy


def test_djangos_own_backends_make_their_cursors_in_one_method():
    assert type(connections["default"])._cursor is vars(BaseDatabaseWrapper)["_cursor"]
    with spying_on("_cursor") as spy:
        connection.cursor().close()
    spy.assert_called_once()


@pytest.mark.parametrize("kind", ["cursor", "chunked_cursor"])
def test_django_passes_each_of_the_drivers_cursors_to_the_connection_to_wrap(kind):
    with spying_on("_prepare_cursor") as spy, getattr(connection, kind)() as cursor:
        spy.assert_called_once_with(cursor.cursor)


@pytest.mark.parametrize(("method", "params"), [("execute", [0]), ("executemany", [[0]])])
def test_an_open_cursor_asks_its_connection_before_each_statement(method, params):
    with connection.cursor() as cursor, spying_on("validate_no_broken_transaction") as spy:
        getattr(cursor, method)(f"DELETE FROM {Message._meta.db_table} WHERE id = %s", params)
    spy.assert_called_once_with()


def test_an_iterator_gets_its_cursor_from_chunked_cursor():
    with spying_on("chunked_cursor") as spy:
        assert list(Message.objects.iterator()) == []
    spy.assert_called_once_with()


def test_django_lists_the_projects_routers_in_order():
    routers = [object(), object()]
    with override_settings(DATABASE_ROUTERS=routers):
        assert router.routers == routers


def test_an_admin_sites_index_takes_its_recent_actions_from_the_base_class(
    admin_client, admin_user, monkeypatch
):
    LogEntry.objects.create(user=admin_user, action_flag=2, object_repr="A logged change")
    assert "A logged change" in admin_client.get("/admin/").text
    monkeypatch.setattr(AdminSite, "get_log_entries", lambda *_: LogEntry.objects.none())
    assert "A logged change" not in admin_client.get("/admin/").text


def test_a_lazy_user_shows_whether_it_has_been_read():
    user = User(username="ada")
    lazy = SimpleLazyObject(lambda: user)
    assert lazy._wrapped is empty
    assert lazy.is_authenticated
    assert lazy._wrapped is user


def test_django_caches_a_users_permissions_only_in_the_attributes_that_a_stream_deletes():
    user = User.objects.create(username="ada")
    user.user_permissions.add(Permission.objects.get(codename="view_user"))
    before = set(vars(user))
    assert user.has_perm("auth.view_user")
    assert set(vars(user)) - before == set(_PERMISSION_CACHES)
    user.user_permissions.clear()
    for name in _PERMISSION_CACHES:
        delattr(user, name)
    assert not user.has_perm("auth.view_user")


def test_argparse_lists_a_commands_options_and_shows_which_may_be_repeated():
    parser = BaseCommand().create_parser("", "")
    once, repeated = parser.add_argument("--once"), parser.add_argument("--many", action="append")
    assert parser._actions[-2:] == [once, repeated]
    assert not isinstance(once, argparse._AppendAction)
    assert isinstance(repeated, argparse._AppendAction)


def test_djangos_reloader_lists_the_imported_files_and_the_command_line(monkeypatch):
    this_file = Path(__file__).resolve()
    assert this_file in dict(autoreload.StatReloader().snapshot_files())
    assert this_file.parents[2] in autoreload.sys_path_directories()
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    monkeypatch.setattr(sys, "argv", [str(this_file), "actors_worker"])
    program, *arguments = autoreload.get_child_arguments()
    assert (program, arguments[-2:]) == (sys.executable, sys.argv)


def test_djangos_lazy_settings_wrap_the_settings_that_are_in_force():
    assert settings.DJANGO_ACTORS is vars(settings)["_wrapped"].DJANGO_ACTORS
    with override_settings(DJANGO_ACTORS={}):
        with pytest.raises(Unauthorized):
            Cart.ref("c").add("tea")
        settings.DJANGO_ACTORS = {"AUTHORIZE_MESSAGE": lambda request: True}
        assert Cart.ref("c").add("tea") == 1


def test_django_shows_that_its_test_environment_is_set_up():
    assert hasattr(test_utils._TestState, "saved_data")


@pytest.mark.databases("postgres")
def test_psycopg_keeps_autocommit_where_the_library_sets_it():
    connection.ensure_connection()
    connection.connection._autocommit = False
    try:
        assert connection.connection.autocommit is False
    finally:
        connection.connection.autocommit = True


@pytest.mark.databases("postgres")
def test_with_a_psycopg_that_keeps_it_elsewhere_calls_only_take_more_trips(spawn):
    child = spawn.python(
        """
        from django.db import connection
        from django.test.utils import CaptureQueriesContext
        from tests.testapp.actors import Journal

        class Renamed:
            def __init__(self, driver):
                vars(self)["driver"] = driver

            def __getattr__(self, name):
                return getattr(self.driver, name.replace("_autocommit", "gone"))

            def __setattr__(self, name, value):
                setattr(self.driver, name, value)

        connection.ensure_connection()
        connection.connection = Renamed(connection.connection)
        with CaptureQueriesContext(connection) as captured:
            Journal.ref("j").write("a")
        assert not [query for query in captured if ";" in query["sql"]]
        """
    )
    assert child.wait() == 0
    assert Journal.ref("j").read() == ["a"]


@pytest.mark.databases("postgres")
def test_a_cursor_factory_that_binds_on_the_server(monkeypatch):
    import psycopg

    connection.close()
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "cursor_factory", psycopg.Cursor)
    try:
        Cart.ref("c").add.enqueue("tea")
        assert Cart.ref("c").add.using(idempotency_key="k")("tea") == 2
    finally:
        connection.close()


@pytest.mark.databases("sqlite")
def test_a_webhooks_connection_never_opens_a_socket_by_itself():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(NotConnected):
        _Pinned(*listener.getsockname()).request("POST", "/")
