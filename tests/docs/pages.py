"""The fenced blocks of a Markdown page."""

import re
from typing import NamedTuple

from tests.harness.workspace import PROJECT_ROOT

FENCE = re.compile(r"^```(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    section: str
    language: str
    text: str
    #: The prose between the last block and this one.
    lead: str


def read(page):
    return (PROJECT_ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    text, found, section, end = read(page), [], "", 0
    for fence in FENCE.finditer(text):
        lead, end = text[end : fence.start()], fence.end()
        section = [section, *re.findall(r"^## (.+)$", lead, re.MULTILINE)][-1]
        found.append(Block(section, fence[1], fence[2], lead))
    return found
