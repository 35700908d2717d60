"""What the manual makes public."""

import re

from tests.docs import api

UNITS = {"KiB": 2**10, "MiB": 2**20, "s": 1, "seconds": 1, "minutes": 60, "days": 86_400}


def settings(root):
    """The default of each, as the manual words it."""
    page = (root / "docs/reference/settings.md").read_text(encoding="utf-8")
    return dict(re.findall(r"^\| `([A-Z_]+)` \| (.+?) \|", page, re.MULTILINE))


def defaults(root):
    """No public name gives a setting's value, so the manual has to speak for the code."""
    return {f"default of {name}": {"value": _value(text)} for name, text in settings(root).items()}


def _value(text):
    if number := re.fullmatch(r"([\d.]+) ?(\w*)", text):
        return float(number[1]) * UNITS.get(number[2], 1)
    return None if text.startswith("none") else text.strip("`")


def only_public(described, root):
    """Return `described` without the names and constructors that the manual does not show."""
    entries, kept = api.entries(root), {}
    pages = "".join(page.read_text(encoding="utf-8") for page in (root / "docs").rglob("*.md"))
    for name, facts in described.items():
        kind, *words = name.split()
        if kind in ("command", "permission", "route", "template"):
            shown = words[0] if "argument" in words else words[-1].rpartition("/")[2]
            if shown in pages:
                kept[name] = facts
        elif words or entries.get(name) is not None:
            kept[name] = facts
        elif name in entries:
            kept[name] = {key: facts[key] for key in facts if key not in ("parameters", "async")}
    return kept
