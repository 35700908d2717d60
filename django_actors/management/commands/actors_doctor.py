"""`manage.py actors_doctor`: run the checks in `operating/doctor/`, and print their findings."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import CommandError, CommandParser
from django.utils import translation

from django_actors.management.command import ActorsCommand, printable
from django_actors.operating.doctor import Examination, Problem, examine


class Command(ActorsCommand):
    help = "Check that this installation is sound. Exits 1, naming the fix, if it is not."
    needs_tables = False
    runs_on_all_databases = True
    # The doctor runs the system checks itself, so that a failure does not stop its other checks.
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--strict", action="store_true", help="exit 1 for warnings too")

    # Some texts are shared with the admin, which translates them. Scripts need them in English.
    @translation.override(None)
    def run(self, **options: Any) -> None:
        try:
            self.authorize("doctor")
        except ImproperlyConfigured as error:
            raise CommandError(printable(error)) from error
        problems: list[Problem] = []
        for examination in examine():
            self._show(examination, quiet=not options["verbosity"])
            problems += examination.problems
        errors = sum(1 for problem in problems if problem.unsound)
        summary = f"{errors} error(s) and {len(problems) - errors} warning(s)."
        if errors or (problems and options["strict"]):
            raise CommandError(summary)
        self.stdout.write(f"This installation is sound: {summary}")

    def _show(self, examination: Examination, *, quiet: bool) -> None:
        """Print one check's result. With `quiet`, a check that passed prints nothing."""
        name = examination.name
        for problem in examination.problems:
            style = self.style.ERROR if problem.unsound else self.style.WARNING
            level = "error" if problem.unsound else "warning"
            self.stdout.write(f"{style(f'{level:<8}')} {name}: {printable(problem.text)}")
            self.stdout.write(f"{'':<8} Fix: {printable(problem.fix)}")
        if examination.waits_for:
            self.stdout.write(f"{'skipped':<8} {name}: mend {examination.waits_for} first.")
        elif not examination.problems and not quiet:
            self.stdout.write(f"{self.style.SUCCESS('ok'.ljust(8))} {name}")
