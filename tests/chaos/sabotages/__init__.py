"""Sabotages: deliberate bugs, each of which must make one named check of the chaos run fail.

A run with a sabotage is a *broken build*: `python -m tests.chaos --break=NAME` runs one, and
`python -m tests.chaos.broken` runs them all. A sabotage is a function that installs hooks from
`hooks.py`. Every process calls it at its start, down to the children of the worker processes. Only
the parent process, which runs the checks, is not sabotaged.

A sabotage may rely on the stored schema, the text of the SQL, other libraries, and the library's
public names. It must use no private name of the library, so that refactoring cannot disarm it. A
sabotage imports actors inside its function, because the command line lists the sabotages before
Django is set up.
"""

from tests.chaos.sabotages import deliveries, messages, other_features, shared_commits, workers  # noqa: F401
from tests.chaos.sabotages.hooks import SABOTAGES, hooks_without_effect, install_in

__all__ = ["SABOTAGES", "hooks_without_effect", "install_in"]
