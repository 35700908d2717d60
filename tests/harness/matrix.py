"""Run the suite on several databases: `python -m tests.harness.matrix [DATABASE ...]`."""

import argparse
import os
import shlex
import sys
import time

from tests.harness import databases, plans
from tests.harness.server import Unavailable
from tests.harness.workspace import PROJECT_ROOT, Workspace

DEFAULT = ["postgres", "mariadb", "sqlite", "sqlite-memory"]
QUICK_DEFAULT = ["postgres", "sqlite"]
REQUIRE_ALL = "ACTORS_TEST_REQUIRE_ALL"


class Run:
    def __init__(self, part, pytest_arguments, workspace):
        print(f"Starting the tests on {part}.", flush=True)
        self.part = part
        self.log = workspace.path / f"{os.urandom(8).hex()}.log"
        command = [sys.executable, "-m", "pytest", *part.arguments, *pytest_arguments]
        self.process = workspace.launch(command, self.log, cwd=PROJECT_ROOT)

    def report(self):
        """Print its whole output in one piece, and give its verdict."""
        output = self.log.read_text(errors="replace")
        print(f"\n{f' {self.part} ':#^80}\n{output}", flush=True)
        code = self.process.returncode
        verdict = "ok" if code == 0 else f"FAILED: pytest's exit code was {code}"
        last_line = output.rstrip().rpartition("\n")[2].strip("= ")
        return f"{verdict}: {last_line}"


def reason_not_to_run(name):
    try:
        databases.require(name)
    except Unavailable as reason:
        if os.environ.get(REQUIRE_ALL):
            return f"FAILED: {REQUIRE_ALL} is set, but {reason}"
        return f"SKIPPED: {reason}"
    return None


def run_all(parts, jobs, pytest_arguments):
    """Start the parts in order, while their loads add up to no more than `jobs`."""
    verdicts, waiting, running = {}, list(parts), []
    with Workspace("matrix") as workspace:
        while waiting or running:
            for part in waiting.copy():
                if not running or part.load + sum(run.part.load for run in running) <= jobs:
                    waiting.remove(part)
                    running.append(Run(part, pytest_arguments, workspace))
            time.sleep(0.1)
            for run in [run for run in running if run.process.poll() is not None]:
                running.remove(run)
                verdicts[str(run.part)] = run.report()
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="DATABASE", help=", ".join(databases.NAMES))
    parser.add_argument("--jobs", type=int, default=3, help="busy runs at a time (default: 3)")
    parser.add_argument("--quick", action="store_true", help="only the tests of `make check`")
    parser.add_argument("--pytest", type=shlex.split, default=[], help="more arguments for pytest")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(databases.NAMES):
        parser.error(f"unknown database {', '.join(sorted(unknown))}")
    if arguments.quick:
        plan, default = plans.quick, QUICK_DEFAULT
    else:
        # An argument may name paths, or leave a part with no tests, which pytest calls a failure.
        plan, default = plans.undivided if arguments.pytest else plans.divided, DEFAULT
    reasons = {name: reason_not_to_run(name) for name in arguments.names or default}
    parts = plan([name for name, reason in reasons.items() if reason is None])
    verdicts = run_all(parts, max(1, arguments.jobs), arguments.pytest)
    verdicts |= {name: reason for name, reason in reasons.items() if reason}
    for name, verdict in sorted(verdicts.items()):
        print(f"{name:<{max(map(len, verdicts))}}  {verdict}")
    return int(any(verdict.startswith("FAILED") for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
