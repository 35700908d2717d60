import re

import pytest

from tests.chaos.broken import chaos, run_broken, was_caught

pytestmark = [pytest.mark.processes, pytest.mark.timeout(400)]


def figure(run, name):
    return int(re.search(rf"^{name} +([\d,]+)$", run.stdout, re.MULTILINE)[1].replace(",", ""))


def test_nothing_is_lost_doubled_reordered_or_stalled_under_faults(database_name):
    run = chaos(f"--database={database_name}", "--messages=1500", "--kills=4", "--no-sync")

    assert run.returncode == 0, run.stdout + run.stderr
    assert figure(run, "messages from callers") == 1500
    assert figure(run, "deliveries") > 0
    assert figure(run, "  of which calls in a transaction") > 0
    assert figure(run, "errands") > 9
    assert figure(run, "the porter's errands") >= 5
    assert figure(run, "live results") > 2
    assert figure(run, "parcels") > 0
    assert figure(run, "  of which rejected") > 0
    assert (figure(run, "kills"), figure(run, "freezes")) == (4, 2)
    assert figure(run, "faults at a chosen moment") > 0
    assert figure(run, "server crashes") == (database_name != "sqlite")


def test_the_checker_fails_on_a_build_that_ignores_keys(database_name):
    run = run_broken(database_name, "key-ignored")

    assert was_caught("key-ignored", run), run.stdout + run.stderr
