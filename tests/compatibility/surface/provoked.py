"""Names that show only when something happens: checks' ids, settings and signals' arguments."""

import contextlib
from collections.abc import Callable

from django.core import checks
from django.core.management import call_command
from django.db import connection, connections
from django.test import override_settings

from django_actors import Actor, outbox, signals
from tests.compatibility import scratch
from tests.compatibility.actors import Logbook
from tests.compatibility.surface import manual


def describe(root):
    found = {}
    with scratch.database():
        call_command("migrate", "django_actors", verbosity=0)
        found |= {f"signal {name}": {"includes": sent} for name, sent in signal_arguments().items()}
        found |= {f"setting {name}": {} for name in manual.settings(root) if is_setting(name)}
        found |= {f"check of {what}": {"includes": ids} for what, ids in check_ids()}
    return found


def signal_arguments():
    sent = {}
    for name in "message_finished", "delivery_finished":

        def receive(signal, name=name, **arguments):
            sent[name] = sorted(arguments)

        getattr(signals, name).connect(receive, weak=False)
    Logbook.ref("any").note("text")
    outbox.cancel(outbox.enqueue("bulletin").delivery_id)
    return sent


def is_setting(name):
    return "django_actors.E001" not in _ids(override_settings(DJANGO_ACTORS={name: None}))


def check_ids():
    yield "SQLite's defaults", _ids()
    usual = set(_ids())
    for what, fault in {
        "an unknown setting": override_settings(DJANGO_ACTORS={"NO_SUCH_SETTING": 1}),
        "a bad value": override_settings(DJANGO_ACTORS={"CALL_TIMEOUT": "soon"}),
        "Oracle": _posing_as("oracle"),
        "a strict isolation level": _posing_as("mysql", isolation_level="serializable"),
        "a hint that cannot be stored": _actor(__annotations__={"run": Callable}, run=None),
        "a version with no migration": _actor(state_version=2),
    }.items():
        yield what, sorted(set(_ids(fault)) - usual)
        usual = set(_ids())


def _ids(fault=None):
    with fault or contextlib.nullcontext():
        return sorted({problem.id for problem in checks.run_checks(tags=["django_actors"])})


@contextlib.contextmanager
def _posing_as(vendor, **options):
    real, poser = connections["default"], connection.copy()
    poser.vendor = vendor
    poser.settings_dict["OPTIONS"].update(options)
    connections["default"] = poser
    try:
        yield
    finally:
        connections["default"] = real


@contextlib.contextmanager
def _actor(**attributes):
    yield type(f"Faulty{len(attributes)}", (Actor,), attributes)
