"""Shows that the checker can fail: `python -m tests.chaos.broken [--database D] [BUILD ...]`."""

import argparse
import subprocess
import sys

from tests.chaos.breaks import BREAKS
from tests.harness.workspace import PROJECT_ROOT

CALM = ["--cuts=0", "--server-crashes=0", "--no-sync"]


def chaos(*arguments):
    command = [sys.executable, "-m", "tests.chaos", *arguments]
    return subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True, check=False)


def run_broken(database, name):
    return chaos(f"--database={database}", f"--break={name}", *BREAKS[name].run, *CALM)


def was_caught(name, run):
    return run.returncode == 1 and f"\nFAILED  {BREAKS[name].check} (" in run.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", default="postgres")
    parser.add_argument("builds", nargs="*", metavar="BUILD", help=", ".join(BREAKS))
    options = parser.parse_args()
    if unknown := set(options.builds) - set(BREAKS):
        parser.error(f"unknown build {', '.join(sorted(unknown))}")
    missed = 0
    for name in options.builds or BREAKS:
        if name in ("no-row-lock", "one-type-at-a-time") and options.database == "sqlite":
            verdict = "does not apply: SQLite has one writer"
        elif was_caught(name, run := run_broken(options.database, name)):
            verdict = f"caught by: {BREAKS[name].check}"
        else:
            verdict = f"NOT CAUGHT\n{run.stdout}{run.stderr}"
            missed += 1
        sys.stdout.write(f"{name:<30}{verdict}\n")
        sys.stdout.flush()
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
