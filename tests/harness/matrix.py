"""Run the suite on several databases: `python -m tests.harness.matrix [DATABASE ...]`."""

import argparse
import os
import shlex
import sys
import time

from tests.harness import databases
from tests.harness.server import Unavailable
from tests.harness.workspace import PROJECT_ROOT, Workspace

# The short run goes last, to fill the core that is free first.
DEFAULT = ["mariadb", "postgres", "sqlite", "sqlite-memory"]
REQUIRE_ALL = "ACTORS_TEST_REQUIRE_ALL"
MEMORY_TESTS = "tests/outbox"


class Run:
    def __init__(self, name, pytest_arguments, workspace):
        print(f"Starting the tests on {name}.", flush=True)
        self.name = name
        self.log = workspace.path / f"{name}.log"
        paths = [MEMORY_TESTS] if name == "sqlite-memory" else []
        command = [sys.executable, "-m", "pytest", f"--database={name}", *paths, *pytest_arguments]
        self.process = workspace.launch(command, self.log, cwd=PROJECT_ROOT)
        self.began = time.monotonic()

    def report(self):
        """Print its whole output in one piece, and give its verdict."""
        print(f"\n{f' {self.name} ':#^80}\n{self.log.read_text(errors='replace')}", flush=True)
        code = self.process.returncode
        verdict = "ok" if code == 0 else f"FAILED: pytest's exit code was {code}"
        return f"{verdict} ({time.monotonic() - self.began:.0f} s)"


def reason_not_to_run(name):
    if name == "sqlite-memory" and not (PROJECT_ROOT / MEMORY_TESTS).is_dir():
        return f"nothing to run: there is no {MEMORY_TESTS}/"
    try:
        databases.require(name)
    except Unavailable as reason:
        if os.environ.get(REQUIRE_ALL):
            return f"FAILED: {REQUIRE_ALL} is set, but {reason}"
        return f"SKIPPED: {reason}"
    return None


def run_all(names, jobs, pytest_arguments):
    verdicts = {name: reason_not_to_run(name) for name in names}
    waiting = [name for name, verdict in verdicts.items() if verdict is None]
    running = []
    with Workspace("matrix") as workspace:
        while waiting or running:
            while waiting and len(running) < jobs:
                running.append(Run(waiting.pop(0), pytest_arguments, workspace))
            time.sleep(0.1)
            for run in [run for run in running if run.process.poll() is not None]:
                running.remove(run)
                verdicts[run.name] = run.report()
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="DATABASE", help=", ".join(databases.NAMES))
    parser.add_argument("--jobs", type=int, default=3, help="databases at a time (default: 3)")
    parser.add_argument("--pytest", type=shlex.split, default=[], help="more arguments for pytest")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(databases.NAMES):
        parser.error(f"unknown database {', '.join(sorted(unknown))}")
    verdicts = run_all(arguments.names or DEFAULT, max(1, arguments.jobs), arguments.pytest)
    for name, verdict in verdicts.items():
        print(f"{name:<14} {verdict}")
    return int(any(verdict.startswith("FAILED") for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
