"""A small project on disk, with a `manage.py`, a settings module and the app `shop`."""

import os
import sys
import textwrap

from tests.harness import environment
from tests.harness.children import Child
from tests.harness.workspace import PROJECT_ROOT

MANAGE = """
import os, sys
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
from django.core.management import execute_from_command_line
execute_from_command_line(sys.argv)
"""
SETTINGS = """
from tests.settings import *
INSTALLED_APPS = [*INSTALLED_APPS, "shop"]
"""


class Project:
    def __init__(self, workspace, url, settings):
        self.folder = workspace.path.resolve() / "site"
        self.children = []
        self._workspace = workspace
        self._variables = os.environ | environment.for_child(url, settings=settings)
        # Python could take a cached file for one that is edited twice within a second.
        self._variables |= {"PYTHONPATH": str(PROJECT_ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
        for name in "DJANGO_SETTINGS_MODULE", "PYTHONUNBUFFERED":
            self._variables.pop(name, None)
        self.write("manage.py", MANAGE)
        self.write("shop/settings.py", SETTINGS)
        self.write("shop/__init__.py", "")
        self.write("shop/actors.py", "")

    def write(self, name, text):
        """Put a whole file in place at once, so that no process reads half of it."""
        path, draft = self.folder / name, self.folder.with_name("draft")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(textwrap.dedent(text))
        draft.replace(path)

    def worker(self, *arguments):
        return self.run(sys.executable, "-u", "manage.py", "actors_worker", *arguments)

    def run(self, *command, cwd=None, env=None):
        """Start a command as a shell would, with no settings module in its environment."""
        log = self._workspace.path / f"{len(self.children)}.log"
        options = {"cwd": cwd or self.folder, "env": self._variables | (env or {})}
        process = self._workspace.launch(list(map(str, command)), log, **options)
        self.children.append(Child(process, log, self._workspace))
        return self.children[-1]
