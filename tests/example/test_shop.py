"""The example shop has settings of its own, so it runs in child processes, on its own file."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2] / "example_project"

pytestmark = pytest.mark.databases("sqlite")


@pytest.fixture
def shop_database(tmp_path):
    return tmp_path / "shop.sqlite3"


@pytest.fixture
def manage(shop_database):
    def run(*arguments, exit_code=0):
        environment = os.environ | {
            "DJANGO_SETTINGS_MODULE": "config.settings",
            "SHOP_DATABASE": str(shop_database),
        }
        done = subprocess.run(
            [sys.executable, "-W", "error::DeprecationWarning", "manage.py", *arguments],
            cwd=PROJECT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert done.returncode == exit_code, done.stdout
        return done.stdout

    return run


def test_the_shop_passes_its_own_tests(manage):
    assert re.search(r"Ran [1-9]\d* tests", manage("test", "shop"))


def test_the_shop_has_no_warning_and_no_missing_migration(manage):
    assert "no issues" in manage("check", "--fail-level", "DEBUG")
    assert "No changes" in manage("makemigrations", "--check", "--dry-run")


@pytest.mark.timeout(180)
def test_the_demo_runs_twice_and_each_run_charges_one_card(manage, shop_database):
    for run in 1, 2:
        assert "claims hold" in manage("demo")
        with closing(sqlite3.connect(shop_database)) as connection:
            [paid] = connection.execute("SELECT count(*) FROM payments_charge WHERE paid")
        assert paid == (run,)


def test_the_demo_stops_at_a_claim_that_is_false(manage):
    code = (
        "from django.core.management import call_command; from django.conf import settings;"
        "settings.DJANGO_ACTORS['AUTHORIZE_MESSAGE'] = lambda request: True; call_command('demo')"
    )
    assert "Not true: Both lookups give None" in manage("shell", "-c", code, exit_code=1)
