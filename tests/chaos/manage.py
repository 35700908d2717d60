"""The `manage.py` of the chaos run's workers: `python -m tests.chaos.manage actors_worker`.

A supervisor starts its worker processes with its own command line, and they start their children
with it too. So every process of a worker runs `main`, which is how a sabotage reaches them all.
"""

import sys
import time
from importlib import import_module

import django
import psutil
from django.conf import settings
from django.core.management import execute_from_command_line

from tests.chaos import config, coordination, process_tree, sabotages

#: The modules that declare the run's actors, channels and schedule.
_MODULES = [
    "bank",
    "fairness_and_rates",
    "message_scenarios",
    "ordered_deliveries",
    "probes",
    "schedules",
    "shared_commits",
    "stored_data",
]


def main():
    began = time.monotonic() - _age_of_this_process()
    role, worker = process_tree.register_this_process(), settings.CHAOS_WORKER
    django.setup()
    if worker in config.TASK_WORKERS:
        coordination.may_pause = role == process_tree.CHILD
    else:
        coordination.may_pause = role == process_tree.WORKER_PROCESS and (
            worker in config.TURN_TARGETS
        )
        for module in _MODULES:
            import_module(f"tests.chaos.{module}")
        import_module("tests.chaos.probes").loading_period[:] = began, time.monotonic()
    sabotages.install_in(worker)
    execute_from_command_line(sys.argv)


def _age_of_this_process():
    """Return the seconds since the start. Both readings count from the boot, in whole ticks."""
    since_boot = time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
    return max(0, since_boot - (psutil.Process().create_time() - psutil.boot_time()))


if __name__ == "__main__":
    main()
