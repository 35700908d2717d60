from dataclasses import dataclass
from io import StringIO
from itertools import pairwise

import pytest
from django.core.management import CommandError, call_command

from tests.operating.outbox import provider, tasks  # noqa: F401


@dataclass
class Run:
    code: int
    output: str
    error: str = ""

    def found(self, level, check):
        """The doctor's findings of this level from this check, each with its fix."""
        lines = self.output.splitlines()
        return [
            f"{line}\n{fix}"
            for line, fix in pairwise(lines)
            if line.startswith(f"{level:<8} {check}:") and fix.lstrip().startswith("Fix: ")
        ]

    def passed(self, check):
        return f"ok       {check}" in self.output.splitlines()


@pytest.fixture
def command():
    def run(*arguments, **options):
        output = StringIO()
        try:
            call_command(*arguments, stdout=output, no_color=True, **options)
        except CommandError as error:
            return Run(error.returncode, output.getvalue(), str(error))
        return Run(0, output.getvalue())

    return run


@pytest.fixture
def doctor(command, db):
    return lambda *arguments: command("actors_doctor", *arguments)
