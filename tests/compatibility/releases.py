"""What has been recorded: a folder in `recorded/` for each release."""

import contextlib
import json
from pathlib import Path

from django.core.management import call_command
from django.db import connection

from tests.compatibility import scratch

FOLDER = Path(__file__).parent / "recorded"
DATABASES = ("sqlite", "postgres", "mariadb")


def names():
    return sorted(path.name for path in FOLDER.iterdir() if path.is_dir())


def latest():
    return names()[-1]


def surface():
    """Return the names that the latest release's manual shows, with the facts about each."""
    return json.loads((FOLDER / latest() / "surface.json").read_text(encoding="utf-8"))


class Recording:
    """One release on one database.

    `rows` chooses a set of rows. Releases after 0.1 have two more sets, `features` and `rare`.
    """

    def __init__(self, release, database, rows="."):
        self.release = release
        self.folder = FOLDER / release / database
        self.rows = Path(rows)

    @property
    def held(self):
        """The request ids, delivery ids and claims that the project had been given."""
        return json.loads((self.folder / self.rows / "held.json").read_text(encoding="utf-8"))

    @contextlib.contextmanager
    def as_left(self):
        """Work on the database as the release left it. Yields the database's URL."""
        with scratch.database() as url:
            self._execute("schema.sql")
            self._execute(self.rows / "rows.sql")
            yield url

    @contextlib.contextmanager
    def upgraded(self):
        with self.as_left() as url:
            call_command("migrate", "django_actors", verbosity=0, skip_checks=True)
            yield url

    def replay_writes(self):
        """Run the SQL that the release's web processes sent. Only the latest release has it."""
        self._execute("writes.sql")

    def _execute(self, file):
        heading = ""
        with connection.cursor() as cursor:
            for number, line in enumerate((self.folder / file).read_text("utf-8").split("\n"), 1):
                if line.startswith("--"):
                    heading = line
                elif line:
                    try:
                        cursor.execute(line)
                    except Exception as error:
                        error.add_note(f"{self.folder / file}:{number} {heading}")
                        raise
