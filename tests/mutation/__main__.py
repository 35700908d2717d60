"""Show that the tests of a refused ack can fail: `tox -e mutation [-- --database=postgres]`.

A worker may only ack a delivery while its claim holds. The ack's SQL checks the claim's
*credential*: who claimed the delivery, when, and the delivery's count of claims. A *mutant* is a
temporary copy of the package in which the SQL checks less. This command runs the credential's tests
on each mutant, and exits with 1 unless exactly the expected tests fail.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tests.harness.workspace import PROJECT_ROOT

#: The SQL condition that the mutants weaken, wherever it stands in the package.
CREDENTIAL = "claimed_by = %s AND claimed_at = %s AND claim_count = %s"
TESTS = "tests/outbox/test_credential.py"
#: The class of tests in which two claims differ only in their count.
COUNTER_REFUSALS = "TestRefusalsThatOnlyTheCounterMakes"
TEST_CLASSES = {"TestRefusals", COUNTER_REFUSALS, "TestControls"}


class Mutant(NamedTuple):
    name: str
    #: The SQL in place of `CREDENTIAL`. It keeps the placeholders, so no Python code has to change.
    condition: str
    #: The classes whose tests must all fail. All other tests must pass.
    must_fail: set[str]


MUTANTS = [
    Mutant("unchanged", CREDENTIAL, set()),
    Mutant("no credential", f"({CREDENTIAL} OR 1 = 1)", {"TestRefusals", COUNTER_REFUSALS}),
    Mutant(
        "no claim counter",
        "claimed_by = %s AND claimed_at = %s AND (claim_count = %s OR 1 = 1)",
        {COUNTER_REFUSALS},
    ),
]


class Result(NamedTuple):
    test_class: str
    test: str
    outcome: str


def write_mutant(folder, mutant):
    """Copy the package and its tests into the folder, and change the credential in the copy."""
    for package in "django_actors", "tests":
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(PROJECT_ROOT / package, folder / package, ignore=ignore)
    shutil.copy(PROJECT_ROOT / "pyproject.toml", folder)
    sources = (folder / "django_actors").rglob("*.py")
    targets = [path for path in sources if CREDENTIAL in path.read_text()]
    if not targets:
        sys.exit(f"No file of the package holds {CREDENTIAL!r}. Update CREDENTIAL and MUTANTS.")
    for path in targets:
        path.write_text(path.read_text().replace(CREDENTIAL, mutant.condition))


def outcome_of(case):
    """Return how a test case of pytest's XML report ended.

    Only a failed assertion counts as "failed", because a mutant that crashes proves nothing.
    """
    if (failure := case.find("failure")) is not None:
        asserted = ("Failed: DID NOT RAISE", "assert ", "AssertionError")
        return "failed" if failure.get("message", "").startswith(asserted) else "crashed"
    return next((tag for tag in ("error", "skipped") if case.find(tag) is not None), "passed")


def run_tests(folder, pytest_arguments):
    """Run the credential's tests in the folder, and return a `Result` for each."""
    report = folder / "report.xml"
    command = [sys.executable, "-m", "pytest", TESTS, f"--junitxml={report}", *pytest_arguments]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if run.returncode not in (0, 1) or not report.exists():
        sys.exit(f"pytest could not run:\n{run.stdout}{run.stderr}")
    return [
        Result(case.get("classname").rpartition(".")[2], case.get("name"), outcome_of(case))
        for case in ElementTree.parse(report).iter("testcase")
    ]


def check(mutant, pytest_arguments):
    """Test the mutant, print a summary, and return whether every test ended as expected."""
    with tempfile.TemporaryDirectory() as folder:
        write_mutant(Path(folder), mutant)
        results = run_tests(Path(folder), pytest_arguments)
    if (found := {result.test_class for result in results}) != TEST_CLASSES:
        sys.exit(f"{TESTS} ran the classes {sorted(found)}, expected {sorted(TEST_CLASSES)}.")
    sys.stdout.write(f"{mutant.name}:\n")
    as_expected = True
    for test_class, test, outcome in results:
        expected = "failed" if test_class in mutant.must_fail else "passed"
        if outcome != expected:
            as_expected = False
            sys.stdout.write(f"  WRONG: {test_class}::{test} {outcome}, expected {expected}\n")
    for test_class in sorted(TEST_CLASSES):
        outcomes = [result.outcome for result in results if result.test_class == test_class]
        failed, passed = outcomes.count("failed"), outcomes.count("passed")
        sys.stdout.write(f"  {test_class}: {failed} failed, {passed} passed\n")
    return as_expected


if __name__ == "__main__":
    as_expected = [check(mutant, sys.argv[1:]) for mutant in MUTANTS]
    sys.exit(0 if all(as_expected) else "The mutation check failed.")
