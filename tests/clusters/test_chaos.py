"""The chaos run on clusters, where a fault of the cluster replaces each server crash."""

import pytest

from tests.chaos.broken import run_chaos
from tests.chaos.test_chaos import figure

pytestmark = [pytest.mark.processes, pytest.mark.timeout(900)]


@pytest.mark.databases("postgres")
def test_nothing_is_lost_doubled_reordered_or_stalled_by_failovers():
    size = "--messages=3000", "--kills=10", "--server-crashes=10"
    run = run_chaos("--database=standby", *size, "--no-sync")

    assert run.returncode == 0, run.stdout + run.stderr
    assert figure(run, "failovers with promotion") == 10
    assert figure(run, "commits left unreplicated") > 0


@pytest.mark.databases("mariadb")
def test_nothing_is_lost_doubled_reordered_or_stalled_by_killed_and_cut_off_nodes():
    size = "--messages=3000", "--kills=10", "--server-crashes=6"
    run = run_chaos("--database=galera", *size, "--no-sync")

    assert run.returncode == 0, run.stdout + run.stderr
    assert (figure(run, "nodes killed"), figure(run, "nodes cut off")) == (3, 3)
