"""Shows that the ack's refusal tests can fail: `tox -e mutation [-- --database=postgres]`.

Each mutant is a temporary copy of the package with less of the credential in the ack.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tests.harness.workspace import PROJECT_ROOT

TARGET = "django_actors/models/outbox.py"
CREDENTIAL = '"claimed_by = %s AND claimed_at = %s AND claim_count = %s", given'
TESTS = "tests/outbox/test_credential.py"
COUNTER_REFUSALS = "TestRefusalsThatOnlyTheCounterMakes"
CLASSES = {"TestRefusals", COUNTER_REFUSALS, "TestControls"}


class Mutant(NamedTuple):
    name: str
    replacement: tuple[str, str] | None
    must_fail: set[str]


MUTANTS = [
    Mutant("unchanged", None, set()),
    Mutant("no credential", (CREDENTIAL, '"1 = 1", []'), {"TestRefusals", COUNTER_REFUSALS}),
    Mutant(
        "no claim counter",
        (CREDENTIAL, '"claimed_by = %s AND claimed_at = %s", given[:2]'),
        {COUNTER_REFUSALS},
    ),
]


def copy_project(folder, replacement):
    for package in "django_actors", "tests":
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(PROJECT_ROOT / package, folder / package, ignore=ignore)
    shutil.copy(PROJECT_ROOT / "pyproject.toml", folder)
    if replacement:
        old, new = replacement
        source = (folder / TARGET).read_text()
        if (count := source.count(old)) != 1:
            sys.exit(f"{TARGET} holds {old!r} {count} times, expected once. Update MUTANTS.")
        (folder / TARGET).write_text(source.replace(old, new))


def outcome(case):
    """Only a failed assertion counts as "failed": a mutant that crashes proves nothing."""
    if (failure := case.find("failure")) is not None:
        asserted = ("Failed: DID NOT RAISE", "assert ", "AssertionError")
        return "failed" if failure.get("message", "").startswith(asserted) else "crashed"
    return next((tag for tag in ("error", "skipped") if case.find(tag) is not None), "passed")


def run_tests(folder, arguments):
    """Gives (class, test, outcome) for each test."""
    report = folder / "report.xml"
    command = [sys.executable, "-m", "pytest", TESTS, f"--junitxml={report}", *arguments]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if run.returncode not in (0, 1) or not report.exists():
        sys.exit(f"pytest could not run:\n{run.stdout}{run.stderr}")
    return [
        (case.get("classname").rpartition(".")[2], case.get("name"), outcome(case))
        for case in ElementTree.parse(report).iter("testcase")
    ]


def check(mutant, arguments):
    with tempfile.TemporaryDirectory() as folder:
        copy_project(Path(folder), mutant.replacement)
        results = run_tests(Path(folder), arguments)
    if (found := {group for group, _, _ in results}) != CLASSES:
        sys.exit(f"{TESTS} ran the classes {sorted(found)}, expected {sorted(CLASSES)}.")
    sys.stdout.write(f"{mutant.name}:\n")
    as_expected = True
    for group, name, got in results:
        expected = "failed" if group in mutant.must_fail else "passed"
        if got != expected:
            as_expected = False
            sys.stdout.write(f"  WRONG: {group}::{name} {got}, but should have {expected}\n")
    for group in sorted(CLASSES):
        got = [result for name, _, result in results if name == group]
        sys.stdout.write(f"  {group}: {got.count('failed')} failed, {got.count('passed')} passed\n")
    return as_expected


if __name__ == "__main__":
    verdicts = [check(mutant, sys.argv[1:]) for mutant in MUTANTS]
    sys.exit(0 if all(verdicts) else "The mutation check failed.")
