"""Beside the database under test, "us" holds the tables too, and "spare" is not listed."""

import shutil

import pytest
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_actors.live import hub
from tests.harness import environment
from tests.harness.children import Spawner
from tests.lifecycle.conftest import _forget_scripts, clock, command  # noqa: F401


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """A migrated SQLite file."""
    file = tmp_path_factory.mktemp("several") / "template.sqlite3"
    with Spawner(f"sqlite:///{file}", quick=True) as spawn:
        child = spawn("migrate", "django_actors", "--verbosity=0")
        assert child.wait() == 0, child.report()
    return file


@pytest.fixture
def add_database(template, tmp_path, transactional_db, request, monkeypatch):
    """`add_database(alias)` makes one for this test, and gives its entry for DATABASES."""
    guarded = BaseDatabaseWrapper.ensure_connection

    def ensure_connection(self):
        # Django's test case refuses to open an alias that it has not been told of.
        if self.connection is None and self.alias != "default":
            self.connect()
        guarded(self)

    monkeypatch.setattr(BaseDatabaseWrapper, "ensure_connection", ensure_connection)

    def add(alias):
        file = shutil.copy(template, tmp_path / f"{alias}.sqlite3")
        entry = environment.database(f"sqlite:///{file}?transaction_mode=IMMEDIATE")
        connections.settings[alias] = connections.configure_settings({"default": {**entry}})[
            "default"
        ]
        request.addfinalizer(lambda: _remove(alias))
        return entry

    return add


def _remove(alias):
    # Its threads may still have this test's file open.
    hub._hubs.pop(alias, None)
    connections[alias].close()
    del connections[alias], connections.settings[alias]


@pytest.fixture
def _two(add_database, actors_settings):
    add_database("us"), add_database("spare")
    actors_settings(DATABASES=["default", "us"])


@pytest.fixture
def fickle(settings):
    settings.DATABASE_ROUTERS = ["tests.several.routers.Fickle"]
