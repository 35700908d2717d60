"""A task that a worker cannot import while a test sets one of these flags."""

import os

from tests.executors.probes import has_flag
from tests.tasks.framework import task

if has_flag("old-code"):
    raise ModuleNotFoundError("No module named 'only_in_the_new_release'")
if has_flag("import-crashes"):
    os._exit(9)


@task
def new_task():
    return "ran"
