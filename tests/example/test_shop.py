import re

import pytest

pytestmark = pytest.mark.databases("sqlite")


def test_the_shop_passes_its_own_tests(manage):
    assert re.search(r"Ran [1-9]\d* tests", manage("test", "shop"))


def test_the_shop_has_no_warning_and_no_missing_migration(manage):
    assert "no issues" in manage("check", "--fail-level", "DEBUG")
    assert "No changes" in manage("makemigrations", "--check", "--dry-run")


@pytest.mark.timeout(180)
def test_the_demo_runs_twice_and_each_run_charges_one_card(manage, rows):
    for run in 1, 2:
        assert "claims hold" in manage("demo")
        assert rows("SELECT count(*) FROM payments_charge WHERE paid") == [(run,)]


def test_the_demo_stops_at_a_claim_that_is_false(manage):
    code = (
        "from django.core.management import call_command; from django.conf import settings;"
        "settings.DJANGO_ACTORS['AUTHORIZE_MESSAGE'] = lambda request: True; call_command('demo')"
    )
    assert "Not true: Both lookups give None" in manage("shell", "-c", code, exit_code=1)
