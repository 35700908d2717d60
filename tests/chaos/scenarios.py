"""Run scenarios in a process that may be killed, and read back what was run.

A *scenario* is a function that uses one feature of the library from start to end, such as sending a
delayed message and cancelling it. Each run of a scenario gets its own key, such as "e7", and may
return a dict of what the library answered. After a kill or a database error the scenario is run
again from the top with the same key, so it must be safe to repeat.

`message_scenarios.py` and `feature_scenarios.py` each run their scenarios through this module.
"""

import time
from dataclasses import dataclass, field

from django.core.management import CommandError
from django.db import Error, connection

from django_actors.exceptions import ActorBusy, CallTimeout
from tests.chaos import coordination, journal


@dataclass(slots=True)
class ScenarioRun:
    """What the journal says about one run of a scenario."""

    #: The name of the scenario's function.
    name: str
    key: str
    began_at: float
    #: The journal's "done" record, which includes what the scenario returned. It is empty if the
    #: run never finished. Its "first_try" is false if the scenario had to be repeated.
    done: dict = field(default_factory=dict)


def key_of(number):
    return f"e{number}"


def number_of(key):
    return int(key.removeprefix("e"))


def run_until_wind_down(process, scenario_for, *, at_least, pause_before):
    """Run `scenario_for(0)`, `scenario_for(1)` and so on, carrying on from the process's journal.

    `at_least` scenarios are run however short the chaos run is. `pause_before(number)` returns the
    seconds to wait before that scenario.
    """
    number = 0
    if last := next(journal.read_backwards(process), None):
        number = last["number"] + 1
        if last["event"] != "done":
            _run_one(process, last["number"], scenario_for(last["number"]), was_killed=True)
    while number < at_least or not coordination.is_winding_down():
        _run_one(process, number, scenario_for(number), was_killed=False)
        number += 1
        coordination.wait_for_side_load_time(pause_before(number))


def _run_one(process, number, scenario, *, was_killed):
    journal.write(process, "began", number=number, scenario=scenario.__name__)
    answers, tries = repeat_until_done(scenario, key_of(number))
    coordination.pause_point(coordination.COMMITTED)
    first_try = tries == 1 and not was_killed
    journal.write(process, "done", number=number, first_try=first_try, **answers or {})


def repeat_until_done(function, *args, **kwargs):
    """Call the function until no fault interrupts it. Return its result and the number of tries."""
    tries = 0
    while True:
        tries += 1
        try:
            return function(*args, **kwargs), tries
        except (Error, ActorBusy, CallTimeout, CommandError) as error:
            # No check reads this journal. It is for whoever investigates a failed run.
            journal.write("errors", function.__name__, why=repr(error))
            connection.close()
            time.sleep(0.1)


def read_runs(process):
    """Return each `ScenarioRun` in the process's journal, oldest first."""
    runs = {}
    for record in journal.read(process):
        key = key_of(record["number"])
        if record["event"] == "began":
            runs.setdefault(key, ScenarioRun(record["scenario"], key, record["at"]))
        else:
            runs[key].done = record
    return list(runs.values())
