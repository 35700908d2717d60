"""A short chaos run, and tests of the means by which broken builds are judged."""

import ast
import re
from pathlib import Path

import pytest

from tests.chaos import broken
from tests.chaos.broken import run_broken, run_chaos
from tests.chaos.fault_history import CUT, FREEZE, UNREACHABLE, Fault, FaultHistory
from tests.chaos.process_tree import CHILD, SUPERVISOR, WHOLE_TREE, WORKER_PROCESS, Member
from tests.chaos.sabotages import SABOTAGES

pytestmark = [pytest.mark.processes, pytest.mark.timeout(400)]


def figure(run, name):
    """Return the number with this label in a run's report."""
    return int(re.search(rf"^{name} +([\d,]+)$", run.stdout, re.MULTILINE)[1].replace(",", ""))


def test_nothing_is_lost_doubled_reordered_or_stalled_under_faults(database_name):
    run = run_chaos(f"--database={database_name}", "--messages=1500", "--kills=4", "--no-sync")

    assert run.returncode == 0, run.stdout + run.stderr
    assert figure(run, "messages from callers") == 1500
    assert figure(run, "deliveries") > 0
    assert figure(run, "  of which calls in a transaction") > 0
    assert figure(run, "message scenarios") > 9
    assert figure(run, "feature scenarios") >= 5
    assert figure(run, "live results") > 2
    assert figure(run, "ordered deliveries") > 0
    assert figure(run, "  of which rejected") > 0
    assert (figure(run, "kills"), figure(run, "freezes")) == (4, 2)
    assert figure(run, "faults at a chosen moment") > 0
    assert figure(run, "faults inside a shared commit") == 2
    assert figure(run, "server crashes") == (database_name != "sqlite")
    assert figure(run, "bad tasks") == 5
    assert figure(run, "quick tasks") > 0
    assert (figure(run, "deploys"), figure(run, "faults of task workers")) == (1, 3)
    assert figure(run, "  of which by deploys") > 0
    for scope in "supervisor", "child", "whole tree":
        assert figure(run, f"faults that hit a {scope}") > 0


@pytest.mark.databases("postgres")
def test_the_checks_catch_a_build_that_ignores_keys(database_name):
    run = run_broken(database_name, "key-ignored")

    result = broken.judge(SABOTAGES["key-ignored"].check, run.stdout)
    assert result == broken.CAUGHT, run.stdout + run.stderr


@pytest.mark.parametrize(
    ("failed", "expected"),
    [
        (["named"], broken.CAUGHT),
        (["named", "other"], broken.CAUGHT),
        ([], broken.NOT_CAUGHT),
        (["other"], broken.OTHER_FAILURE),
        (["named", broken.PROCESSES_CHECK], broken.OTHER_FAILURE),
        ([broken.EFFECT_CHECK], broken.NO_EFFECT),
        (["named", broken.EFFECT_CHECK], broken.NO_EFFECT),
    ],
)
def test_a_build_is_caught_only_if_its_sabotage_acted_and_its_own_check_failed(failed, expected):
    checks = "named", "other", broken.PROCESSES_CHECK, broken.EFFECT_CHECK
    lines = (f"FAILED  {check} (1)" if check in failed else f"ok      {check}" for check in checks)

    assert broken.judge("named", "\n".join(lines)) == expected


def test_a_build_that_crashes_before_its_report_is_not_caught():
    assert broken.judge("named", "") == broken.OTHER_FAILURE


ON_A_THREAD = Member("worker.1", WORKER_PROCESS, 20, 0, 20)
IN_A_CHILD = Member("worker.1", CHILD, 30, 0, 20)


def freeze(scope, pid, since=100, until=110, tree="worker.1"):
    return Fault(FREEZE, since, until, tree, scope, pid)


@pytest.mark.parametrize(
    ("member", "faults", "is_allowed"),
    [
        (IN_A_CHILD, [], False),
        (IN_A_CHILD, [freeze(WHOLE_TREE, 10)], True),
        (IN_A_CHILD, [freeze(WHOLE_TREE, 10, tree="other.1")], False),
        (IN_A_CHILD, [freeze(WHOLE_TREE, 10, since=104)], False),
        (IN_A_CHILD, [freeze(WHOLE_TREE, 10, since=90, until=105)], False),
        (IN_A_CHILD, [freeze(SUPERVISOR, 10)], False),
        (IN_A_CHILD, [freeze(WORKER_PROCESS, 20)], False),
        (IN_A_CHILD, [freeze(CHILD, 30)], False),
        (ON_A_THREAD, [freeze(WORKER_PROCESS, 20)], True),
        (ON_A_THREAD, [freeze(WORKER_PROCESS, 21)], False),
        (IN_A_CHILD, [Fault(UNREACHABLE, 100, 105.5)], True),
        (IN_A_CHILD, [Fault(UNREACHABLE, 104, 105.5)], False),
        (IN_A_CHILD, [Fault(CUT, 100, 110)], False),
        (IN_A_CHILD, [Fault(UNREACHABLE, 100, 103), freeze(WHOLE_TREE, 10, since=103)], True),
        (IN_A_CHILD, [Fault(UNREACHABLE, 100, 102), freeze(WHOLE_TREE, 10, since=104)], False),
    ],
)
def test_an_overlap_is_allowed_only_if_the_host_was_away_while_its_claim_ran_out(
    member, faults, is_allowed
):
    history = FaultHistory(faults)

    assert history.kept_from_extending(member, ttl=6, taken_over_at=106) == is_allowed


def test_the_chaos_run_imports_only_public_modules_of_the_library():
    imported = set()
    for path in Path(__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)

    submodules = {name for name in imported if name.startswith("django_actors.")}
    assert submodules == {f"django_actors.{name}" for name in ("exceptions", "models", "signals")}
