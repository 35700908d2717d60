"""What the manual makes public."""

import re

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
    """Without the members and constructors that the API reference does not show."""
    entries, kept = _entries(root), {}
    for name, facts in described.items():
        owner, _, member = name.rpartition(".")
        if " " in name or (name in entries and _shows_signature(entries[name])):
            kept[name] = facts
        elif name in entries:
            kept[name] = {key: facts[key] for key in facts if key not in ("parameters", "async")}
        elif owner in entries and _shows_member(entries[owner], member):
            kept[name] = facts
    return kept


def _entries(root):
    """The directive and text of each top-level entry, by its name."""
    page = (root / "docs/reference/api.md").read_text(encoding="utf-8")
    entries, module = {}, None
    for text, kind, name in re.findall(
        r"^(\.\. (\w+):: ([\w.]+).*(?:\n(?: .*)?$)*)", page, re.MULTILINE
    ):
        if kind.endswith("module"):
            module = name
        else:
            pathless = name in ("ActorReference", "OperationHandle")
            entries[name if pathless else f"{module}.{name}"] = text
            entries |= dict.fromkeys(re.findall(r"Also `([\w.]+)`", text), text)
    return entries


def _shows_signature(entry):
    return not re.match(r"\.\. auto(class|exception):: \w+\(\)", entry)


def _shows_member(entry, member):
    shown, _, excluded = entry.partition(":exclude-members:")
    if member in re.findall(r"\w+", excluded.partition("\n")[0]):
        return False
    # A class that is shown with its constructor, such as `Retry`, keeps what that takes.
    shows_all = ":members:\n" in shown or re.match(
        r"\.\. (autoexception|autoclass:: \w+\b(?!\())", entry
    )
    return bool(shows_all) or member in re.findall(r"\w+", entry)
