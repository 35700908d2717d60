"""The example shop has settings of its own, so it runs in child processes, on its own file."""

import sqlite3
from contextlib import closing

import pytest

from tests.example.site import commands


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
    with commands(shop_database) as launch:
        yield launch


@pytest.fixture
def manage(start):
    def run(*arguments, exit_code=0):
        child = start(*arguments)
        assert child.wait(timeout=170) == exit_code, child.output
        return child.output

    return run
