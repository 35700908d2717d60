"""A package that re-exports its tasks, one of which imports the other from the package."""

import time

# The pause lets a second thread begin to import the other task's module.
time.sleep(0.2)

from tests.executors.reexporting.first import one  # noqa: E402
from tests.executors.reexporting.second import two  # noqa: E402

__all__ = ["one", "two"]
