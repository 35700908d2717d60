"""Show that the chaos run's checks can fail, by running it with each sabotage in turn.

A run with one of the deliberate bugs in `sabotages/` is a broken build. This command exits with
1 unless every broken build is caught by the check that its sabotage names.
"""

import argparse
import re
import subprocess
import sys

from tests.chaos.sabotages import SABOTAGES
from tests.harness.workspace import PROJECT_ROOT

#: The two lines of a run's report that are about the run itself, and not about a guarantee.
PROCESSES_CHECK = "no process failed or stalled"
EFFECT_CHECK = "the sabotage took effect"

CAUGHT = "caught"
NOT_CAUGHT = "NOT CAUGHT"
NO_EFFECT = "ERROR: the sabotage never took effect"
OTHER_FAILURE = "ERROR: the run failed for another reason"


def run_chaos(*arguments):
    """Run `python -m tests.chaos`, and return the finished process with its output."""
    command = [sys.executable, "-m", "tests.chaos", *arguments]
    return subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True, check=False)


def run_broken(database, name):
    """Run one broken build, with no faults but those that its sabotage asks for."""
    no_server_faults = "--cuts=0", "--server-crashes=0", "--no-sync"
    options = *SABOTAGES[name].run_options, *no_server_faults
    return run_chaos(f"--database={database}", f"--break={name}", *options)


def failed_checks(report):
    return re.findall(r"^FAILED  (.+) \([\d,]+\)$", report, re.MULTILINE)


def judge(check, report):
    """Return one of the four results above, for a broken build that `check` should catch.

    A crashed or stalled process leaves work undone, which fails many checks whatever the sabotage
    did. So such a run proves nothing, even if the named check is among those that failed.
    """
    failed = failed_checks(report)
    passed = re.findall(r"^ok      (.+)$", report, re.MULTILINE)
    if EFFECT_CHECK in failed:
        return NO_EFFECT
    if EFFECT_CHECK not in passed or PROCESSES_CHECK not in passed:
        return OTHER_FAILURE
    if check in failed:
        return CAUGHT
    return NOT_CAUGHT if check in passed and not failed else OTHER_FAILURE


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.broken", description=__doc__)
    parser.add_argument("--database", default="postgres")
    parser.add_argument("builds", nargs="*", metavar="BUILD", help=", ".join(SABOTAGES))
    options = parser.parse_args()
    if unknown := set(options.builds) - set(SABOTAGES):
        parser.error(f"unknown build {', '.join(sorted(unknown))}")
    exit_code = 0
    for name in options.builds or SABOTAGES:
        sabotage = SABOTAGES[name]
        if sabotage.needs_server and options.database == "sqlite":
            text = "does not apply: SQLite has one writer"
        else:
            run = run_broken(options.database, name)
            result = judge(sabotage.check, run.stdout)
            if result == CAUGHT:
                text = f"caught by: {sabotage.check}"
                if others := [c for c in failed_checks(run.stdout) if c != sabotage.check]:
                    text += f" (also failed: {'; '.join(others)})"
            else:
                text, exit_code = f"{result}\n{run.stdout}{run.stderr}", 1
        sys.stdout.write(f"{name:<34}{text}\n")
        sys.stdout.flush()
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
