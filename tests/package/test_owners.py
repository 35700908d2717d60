"""Each change of a message or a delivery has one owner."""

import re
from pathlib import Path

import pytest

import django_actors

pytestmark = pytest.mark.databases("sqlite")

PACKAGE = Path(django_actors.__file__).parent


def writers(table, model):
    ways = [
        rf"\.(insert\w*|update|updating|delete)\(\s*{table}\b",
        rf"(INSERT INTO|UPDATE|DELETE FROM) \{{{table}\}}",
        rf"\b{model}\.objects\b.*\.(create|update|delete|bulk_\w+|\w+_or_create)\(",
    ]
    sources = PACKAGE.rglob("*.py")
    found = [path for path in sources if re.search("|".join(ways), path.read_text())]
    return [path.relative_to(PACKAGE).as_posix() for path in found]


def test_only_mailboxes_writes_a_message():
    assert writers("MESSAGE", "Message") == ["mailbox/store/messages.py"]


def test_only_the_outbox_writes_a_delivery():
    assert writers("DELIVERY", "Delivery") == ["deliveries/store/changes.py"]
