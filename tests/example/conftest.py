"""The example shop has settings of its own, so it runs in child processes, on its own file."""

import os
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.harness.children import Child
from tests.harness.workspace import PROJECT_ROOT, Workspace


@pytest.fixture
def shop_database(tmp_path):
    return tmp_path / "shop.sqlite3"


@pytest.fixture
def rows(shop_database):
    def select(sql):
        with closing(sqlite3.connect(shop_database)) as connection:
            return connection.execute(sql).fetchall()

    return select


@pytest.fixture
def start(shop_database):
    """Starts one of the shop's commands, which ends with the test at the latest."""
    environment = os.environ | {
        "DJANGO_SETTINGS_MODULE": "config.settings",
        "SHOP_DATABASE": str(shop_database),
    }
    with Workspace("shop") as workspace:

        def launch(*arguments):
            command = [sys.executable, "-W", "error::DeprecationWarning", "manage.py", *arguments]
            log = workspace.path / f"{os.urandom(8).hex()}.log"
            folder = PROJECT_ROOT / "example_project"
            return Child(
                workspace.launch(command, log, cwd=folder, env=environment), log, workspace
            )

        yield launch


@pytest.fixture
def manage(start):
    def run(*arguments, exit_code=0):
        child = start(*arguments)
        assert child.wait(timeout=170) == exit_code, child.output
        return child.output

    return run
