"""Follows a page as a reader would, in a folder of its own.

- A `python` block starts with `# path`, and is that file, or with `# path, at the end`.
- A `console` block's `$` lines are typed into a shell. The other lines are what they print.
- A `pycon` block is typed into `manage.py shell`: a new one if the prose before it names that
  command, and otherwise the one that is open.

In output, `...` stands for any text.
"""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
DOCTEST = (
    "import doctest, sys; "
    f"result = doctest.testfile('session.txt', module_relative=False, optionflags={FLAGS}); "
    "sys.exit(result.failed or not result.attempted)"
)
# These would point a new project at the suite's settings, code or repository.
NOT_INHERITED = ("DJANGO_", "PYTHON", "GIT_", "VIRTUAL_ENV")


class Reader:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"
        self.transcript = ""

    def follow(self, blocks):
        assert blocks, "There is nothing to follow."
        steps = {"python": self._save, "console": self._console, "pycon": self._session}
        for block in _with_sessions_joined(blocks):
            steps[block.language](block.text)

    def run(self, command):
        """Give what it prints. Its variables last, so that a virtualenv stays active."""
        saved = self.folder.parent / f"{self.folder.name}.env"
        done = subprocess.run(
            ["bash", "-ec", f"{command}\nenv -0 > {shlex.quote(str(saved))}"],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert done.returncode == 0, f"$ {command}\n{done.stdout}"
        self.env = dict(entry.split("=", 1) for entry in saved.read_text().split("\0") if entry)
        self.transcript += done.stdout
        return done.stdout

    def _save(self, text):
        name, at_the_end = re.match(r"# (\S+\.py)(, at the end)?\n", text).groups()
        path = self.folder / name
        path.write_text(f"{path.read_text()}\n\n{text}" if at_the_end else text)

    def _console(self, text):
        before, *steps = re.split(r"^\$ ", text, flags=re.MULTILINE)
        assert not before, f"A console block starts with `$ `:\n{text}"
        for step in steps:
            command, _, shown = step.partition("\n")
            printed = self.run(command)
            complaint = f"$ {command}\nThe page shows:\n{shown}\nIt printed:\n{printed}"
            assert _shows(shown, printed), complaint

    def _session(self, text):
        (self.folder / "session.txt").write_text(text)
        self.run(f"python manage.py shell --command {shlex.quote(DOCTEST)}")


def _shows(shown, printed):
    parts = " ".join(shown.split()).split("...")
    pattern = ".*".join(re.escape(part.strip()) for part in parts)
    return re.fullmatch(pattern, " ".join(printed.split()))


def _with_sessions_joined(blocks):
    joined = []
    for block in blocks:
        in_shell = joined and joined[-1].language == block.language == "pycon"
        if in_shell and "manage.py shell" not in block.lead:
            joined[-1] = joined[-1]._replace(text=joined[-1].text + block.text)
        else:
            joined.append(block)
    return joined
