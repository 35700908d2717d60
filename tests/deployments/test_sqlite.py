"""SQLite shared by several processes."""

import sqlite3
from contextlib import closing

import pytest
from django.db import connection

from tests.deployments.crowd import prove_order_in_a_crowd
from tests.harness.redirection import redirected

pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.timeout(240)]

RECOMMENDED = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"}


@pytest.fixture
def recommended(transactional_db, tmp_path):
    """A copy of the database, since WAL would stay with the file for every later test."""
    database = {"NAME": str(tmp_path / "copy.sqlite3"), "OPTIONS": RECOMMENDED}
    connection.ensure_connection()
    with closing(sqlite3.connect(database["NAME"])) as copy:
        connection.connection.backup(copy)
    with redirected(**database):
        connection.ensure_connection()
        yield database


def test_several_processes_with_djangos_default_settings(workers, gate, tmp_path, eventually):
    prove_order_in_a_crowd(workers, gate, tmp_path, eventually, {})


def test_several_processes_with_immediate_and_wal(recommended, workers, gate, tmp_path, eventually):
    prove_order_in_a_crowd(workers, gate, tmp_path, eventually, recommended)


def test_the_scenario_with_immediate_and_wal(recommended, play):
    play("messages", "requests", database=recommended | {"ATOMIC_REQUESTS": True})
