"""The public surface, as a dictionary from each name to the facts about it that code relies on."""

from tests.compatibility.surface import manual, names, provoked, wiring


def describe(root):
    """All that this process offers, and what the manual under `root` says of settings.

    It registers faulty actors, so it needs a process of its own, on SQLite.
    """
    return names.describe() | wiring.describe() | manual.defaults(root) | provoked.describe(root)
