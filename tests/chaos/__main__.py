"""Move money while processes and the server fail, and check that nothing is lost or stalls.

It exits with 1 if a check fails. The seed fixes the messages and the order of the faults, but not
the moments at which they land. tests/chaos/__init__.py tells how a run works.
"""

import argparse
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import django
from django.core.management import call_command

from tests.chaos import config
from tests.chaos.broken import EFFECT_CHECK, PROCESSES_CHECK
from tests.chaos.process_tree import CHILD, SUPERVISOR, WHOLE_TREE, WORKER_PROCESS
from tests.chaos.sabotages import SABOTAGES, hooks_without_effect
from tests.harness import databases, environment
from tests.harness.server import Unavailable
from tests.harness.workspace import Workspace

#: The labels of the report's figures about faults, in order.
FAULT_FIGURES = [
    "kills",
    "freezes",
    "freezes past the time-outs",
    "faults at a chosen moment",
    "faults inside a shared commit",
    "deploys",
    "faults of task workers",
    *(f"faults that hit a {scope}" for scope in (SUPERVISOR, WORKER_PROCESS, CHILD, WHOLE_TREE)),
    "cuts",
    "connections cut",
    "server crashes",
]
#: The most violations of one check that the report shows.
MOST_SHOWN = 5
SERVERS = databases.SERVERS | databases.CLUSTERS


def count(text):
    """Parse an option's value: a number of zero or more, which may have commas."""
    if (number := int(text.replace(",", ""))) < 0:
        raise ValueError(text)
    return number


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--database", choices=["sqlite", *SERVERS], default="sqlite")
    add("--messages", type=count, default=3000, help="from callers; turns and acks send more")
    add("--kills", type=count, default=6)
    add("--freezes", type=count, help="default: 2, and one for every 8 kills")
    add("--cuts", type=count, help="each of half the connections; default: as many as freezes")
    add("--server-crashes", type=count, help="in a cluster, failovers or lost nodes; default: 1")
    add("--bad-tasks", type=count, help="default: 5, and one for every 5 kills")
    add("--deploys", type=count, help="over long tasks; default: 1, and one for every 10 kills")
    add(
        "--task-faults",
        type=count,
        help="kills and freezes of task workers; default: 3, and one for every 5 kills",
    )
    add(
        "--shared-faults",
        type=count,
        help="kills and freezes inside a shared commit; default: 2, and one for every 8 kills",
    )
    add("--side-share", type=float, default=1, help="of each minute, in which side-loads run")
    add("--batch", type=count, default=40, help="the most messages in a caller's transaction")
    add("--lead", type=count, default=25, help="the steps that a caller may be ahead of workers")
    add("--seed", type=int, default=1)
    add("--no-sync", action="store_true", help="do not have the server wait for the disk")
    add("--break", dest="sabotage", choices=SABOTAGES, help="run with this deliberate bug")
    add("--keep", type=Path, metavar="FOLDER", help="a new folder for the journals and logs")
    options = parser.parse_args()
    has_server = options.database != "sqlite"
    if options.messages < 100:
        parser.error("--messages must be at least 100")
    if options.batch < 10:
        parser.error("--batch must be at least 10")
    if not 0.1 <= options.side_share <= 1:
        parser.error("--side-share must be from 0.1 to 1")
    if not has_server and (options.cuts or options.server_crashes):
        parser.error("SQLite has no server to crash and no connections to cut")
    if options.keep and options.keep.exists():
        parser.error(
            f"--keep: {options.keep} exists, and its journals would be taken for this run's"
        )
    try:
        databases.require(options.database)
    except Unavailable as reason:
        parser.error(f"cannot run on {options.database}: {reason}")
    freezes = 2 + options.kills // 8 if options.freezes is None else options.freezes
    defaults = {
        "freezes": freezes,
        "cuts": freezes if has_server else 0,
        "server_crashes": int(has_server),
        "bad_tasks": 5 + options.kills // 5,
        "deploys": 1 + options.kills // 10,
        "task_faults": 3 + options.kills // 5,
        "shared_faults": 2 + options.kills // 8,
    }
    for name, default in defaults.items():
        if getattr(options, name) is None:
            setattr(options, name, default)
    return options


def set_up_django(url, folder, options):
    """Set Django up for this process and for those that it starts, and create the tables."""
    actors = {
        "TURN_TIMEOUT": config.TURN_TIMEOUT,
        "CLAIM_TTL": config.CLAIM_TTL,
        "RETRY_BACKOFF": 0.02,
        "POLL_INTERVAL": 0.1,
        "CARRY": ["tests.chaos.carried_context.carrier"],
        "TELEMETRY": True,
        "ENCRYPTION_KEYS": config.ENCRYPTION_KEYS,
    }
    apps = ["django.contrib.auth", "django.contrib.contenttypes", "django_actors", "tests.chaos"]
    queues = {
        # The schedule's tasks run on threads. So the bank's worker processes seldom have children,
        # and mostly live through a freeze, to come back with stale claims.
        "default": {"executor": "thread"},
        config.TASK_QUEUE: {
            "concurrency": 3,
            "max_attempts": 20,
            "backoff": 0.05,
            "max_memory": config.TASK_MAX_MEMORY,
        },
    }
    backend = {"BACKEND": "django_actors.tasks.Backend", "QUEUES": list(queues)}
    settings = {
        "INSTALLED_APPS": apps,
        "ROOT_URLCONF": None,
        "TASKS": {"default": {**backend, "OPTIONS": {"queues": queues}}},
        "CHAOS_FOLDER": str(folder),
        "CHAOS_BEGAN": time.monotonic(),
        "CHAOS_SIDE_SHARE": options.side_share,
        "CHAOS_SABOTAGE": options.sabotage,
    }
    os.environ.update(environment.for_child(url, actors=actors, settings=settings))
    django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0)


def run(options, server):
    """Make the run. Return its figures by label, and the list of violations of each check."""
    # These modules use models, so they can only be imported once Django is set up.
    from tests.chaos.checks import ALL_CHECKS
    from tests.chaos.evidence import Evidence
    from tests.chaos.faults import FaultInjector, Stalled
    from tests.chaos.processes import Programs
    from tests.chaos.workers import explain_endings

    began = time.monotonic()
    with Programs(options) as programs:
        injector = FaultInjector(options, server, programs)
        try:
            injector.run()
        except Stalled as stalled:
            programs.failures.append(str(stalled))
    ended = time.monotonic()
    evidence = Evidence()
    violations = {check.__name__.replace("_", " "): list(check(evidence)) for check in ALL_CHECKS}
    violations["steady worker stays flat"] = list(injector.resources.violations())
    ending_figures, unexplained_endings = explain_endings(evidence)
    violations[PROCESSES_CHECK] = programs.failures + unexplained_endings
    if cluster_faults := injector.cluster_faults:
        violations["every node was in use"] = cluster_faults.unused_nodes()
    if options.sabotage:
        violations[EFFECT_CHECK] = hooks_without_effect()
    figures = {
        "database": options.database,
        "seed": str(options.seed),
        "the side-loads' share of the time": f"{options.side_share:.0%}",
        **evidence.figures(),
        **{label: injector.counts[label] for label in FAULT_FIGURES},
        **ending_figures,
        **(cluster_faults.figures() if cluster_faults else {}),
        **injector.resources.figures(),
        "seconds to run": round(ended - began),
        "seconds to check": round(time.monotonic() - ended),
    }
    return figures, violations


def report_lines(figures, violations):
    """Yield the lines of the report, which `broken.py` and the tests parse."""
    for label, value in figures.items():
        yield f"{label:<34}{format(value, ',') if isinstance(value, int) else value:>22}"
    yield ""
    for check, found in violations.items():
        yield f"FAILED  {check} ({len(found):,})" if found else f"ok      {check}"
        yield from (f"          {violation}" for violation in found[:MOST_SHOWN])


def main():
    options = parse_options()
    with ExitStack() as stack:
        scratch = stack.enter_context(Workspace("chaos")).path.resolve()
        folder = (options.keep or scratch / "journals").absolute()
        folder.mkdir(parents=True)
        if options.database == "sqlite":
            server = None
            url = f"sqlite:///{quote(str(scratch))}/bank.sqlite3?transaction_mode=IMMEDIATE"
            url += f"&init_command={quote('PRAGMA journal_mode=WAL')}"
        else:
            # The run kills its server, so it starts its own, whatever the environment names.
            server = SERVERS[options.database](durable=not options.no_sync)
            url = stack.enter_context(server).url
        set_up_django(url, folder, options)
        figures, violations = run(options, server)
    sys.stdout.writelines(f"{line}\n" for line in report_lines(figures, violations))
    return int(any(violations.values()))


if __name__ == "__main__":
    sys.exit(main())
