"""A real worker for the project in `actors`, with its clock stopped."""

SET_UP = """
    import os
    from datetime import datetime

    import time_machine
    from django.test.utils import setup_test_environment

    import tests.compatibility.actors
    from tests.compatibility.recording import WORKER_PID

    os.environ[WORKER_PID] = str(os.getpid())
    # Outside a test, a worker goes by the database's clock.
    setup_test_environment()
    time_machine.travel(datetime.fromisoformat({moment!r}), tick=False).start()
"""
IN_THIS_PROCESS = """
    import sys
    from django.core.management import call_command

    call_command("actors_worker", *sys.argv[1:])
"""


def start(spawn, moment, *options):
    """Start a worker that is a single process, so that nothing cleans up after its crash."""
    return spawn.python(SET_UP.format(moment=moment.isoformat()) + IN_THIS_PROCESS, *options)


def start_supervised(spawn, moment, *options):
    return spawn.worker_with_set_up(SET_UP.format(moment=moment.isoformat()), *options)
