"""The names that docs/reference/api.md shows.

- A `##` heading in backticks is a module, and a `###` heading in backticks a class.
- The first cell of a row has names in that class or module, each with or without a signature.
- A row's `Attributes:`, and the parameters of a class's signature, are members of what it names.
"""

import re


def entries(root):
    """For each full name, the text between its parentheses, or None if it has none."""
    found, module, scope = {}, "", ""
    for line in (root / "docs/reference/api.md").read_text(encoding="utf-8").splitlines():
        if heading := re.match(r"(###?) (?:`([\w.]+)`$)?", line):
            level, name = heading.groups()
            if level == "##":
                module = scope = f"{name}." if name else ""
            elif name:
                found[module + name], scope = None, f"{module}{name}."
            else:
                scope = module
        elif line.startswith("| `"):
            found |= _row(scope, line)
    assert found, f"The API reference under {root} is not in the form that this module reads."
    return found


def _row(scope, line):
    found = {}
    for match in re.finditer(r"`([\w.]+)(?:\((.*?)\))?`", line.split("|")[1]):
        name, signature = match.groups()
        members = re.findall(r"`(\w+)`", line.partition("Attributes:")[2].partition(".")[0])
        if signature and name.rpartition(".")[2][0].isupper():
            members += [each.partition("=")[0] for each in signature.split(", ")]
        found[scope + name] = signature
        found |= dict.fromkeys(f"{scope}{name}.{member}" for member in members)
    return found
