"""Starting the shop, and using its page."""

import os
import re
import sys
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.harness.children import Child
from tests.harness.workspace import PROJECT_ROOT, Workspace

PATIENCE = {"timeout": 30_000}


@contextmanager
def commands(database):
    """Gives a function that starts one of the shop's commands. All end with the block."""
    environment = os.environ | {
        "DJANGO_SETTINGS_MODULE": "config.settings",
        "SHOP_DATABASE": str(database),
    }
    with Workspace("shop") as workspace:

        def launch(*arguments):
            command = [sys.executable, "-W", "error::DeprecationWarning", "manage.py", *arguments]
            log = workspace.path / f"{os.urandom(8).hex()}.log"
            folder = PROJECT_ROOT / "example_project"
            return Child(
                workspace.launch(command, log, cwd=folder, env=environment), log, workspace
            )

        yield launch


class Site:
    def __init__(self, child):
        self.child = child
        self.child.wait_for_output("started.", timeout=90)
        self.url, port = re.search(r"(http://127\.0\.0\.1:(\d+))/", self.child.output).groups()
        self.port = int(port)
        self.passwords = dict(re.findall(r"(\w+) +password (\w+)", self.child.output))

    def log_in(self, page, name, path):
        page.goto(path)
        page.get_by_label("Username").fill(name)
        page.get_by_label("Password").fill(self.passwords[name])
        page.get_by_role("button", name="Log in").click()


def seat(page, name, status):
    return page.get_by_role("button", name=f"{name}, {status}")


def says(page, text):
    expect(page.get_by_role("status")).to_contain_text(text, **PATIENCE)


def pay(page, card):
    page.get_by_label("Card").select_option(label=card)
    page.get_by_role("button", name="Pay 25.00 EUR").click()
