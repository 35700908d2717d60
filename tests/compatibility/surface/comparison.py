"""Whether code that was written for one surface still works on another."""

BY_POSITION = ("position", "either", "*")


def breaks(old, new):
    """A line for each promise of `old` that `new` does not keep. Additions break none."""
    found = []
    for name, facts in old.items():
        if name not in new:
            found.append(f"{name} is gone")
            continue
        for fact, was in facts.items():
            if fact in new[name]:
                problems = RULES.get(fact, _same)(was, new[name][fact])
            else:
                problems = ["it has none now"]
            found += [f"{name}, {fact}: {problem}" for problem in problems]
    return found


def _same(was, now):
    return [] if was == now else [f"{was!r} became {now!r}"]


def _no_fewer(was, now):
    return [f"{each} is gone" for each in was if each not in now]


def _no_more(was, now):
    return [f"{each} is new" for each in now if each not in was]


def _parameters(was, now):
    unmatched = list(now)
    for index, (name, kind, *default) in enumerate(was):
        match = _counterpart(index, name, kind, now)
        if match is None:
            yield f"{name} can no longer be passed as it was"
            continue
        unmatched.remove(match)
        if default and default != match[2:]:
            yield f"the default of {name} is no longer {default[0]!r}"
    for name, kind, *default in unmatched:
        if not default and kind not in ("*", "**"):
            yield f"{name} is required"


def _counterpart(index, name, kind, now):
    kinds = {kind, "either"} if kind in ("position", "keyword") else {kind}
    candidates = now[index : index + 1] if kind in BY_POSITION else now
    by_name = kind in ("either", "keyword")
    return next((p for p in candidates if p[1] in kinds and (p[0] == name or not by_name)), None)


RULES = {
    "parameters": _parameters,
    "ancestors": _no_fewer,
    "includes": _no_fewer,
    "requires": _no_more,
}
