"""Move money while processes and the server fail, and check that nothing is lost or stalls.

It exits with 1 if a check fails. The seed fixes the messages and the order of the faults, but not
the moments at which they land.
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

from tests.chaos import rules
from tests.chaos.breaks import BREAKS
from tests.harness import databases, environment
from tests.harness.server import Unavailable
from tests.harness.workspace import Workspace

FAULTS = [
    "kills",
    "kills of workers",
    "freezes",
    "freezes past the time-outs",
    "faults at a chosen moment",
    "cuts",
    "connections cut",
    "server crashes",
    "workers that wound down",
    "  of which never frozen",
]
SHOWN = 5
SERVERS = databases.SERVERS | databases.CLUSTERS


def count(text):
    if (number := int(text.replace(",", ""))) < 0:
        raise ValueError(text)
    return number


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--database", choices=["sqlite", *SERVERS], default="sqlite")
    add("--messages", type=count, default=3000, help="from callers; turns and acks send more")
    add("--kills", type=count, default=6)
    add("--freezes", type=count, help="default: 2, and one for every 8 kills")
    add("--cuts", type=count, help="each of half the connections; default: as many as freezes")
    add("--server-crashes", type=count, help="in a cluster, failovers or lost nodes; default: 1")
    add("--side-share", type=float, default=1, help="of each minute, in which side-loads run")
    add("--batch", type=count, default=40, help="the most messages in a caller's transaction")
    add("--lead", type=count, default=25, help="the steps that a caller may be ahead of workers")
    add("--seed", type=int, default=1)
    add("--no-sync", action="store_true", help="do not have the server wait for the disk")
    add("--break", dest="broken", choices=BREAKS, help="run a deliberately broken build")
    add("--keep", type=Path, metavar="FOLDER", help="a new folder for the journals and logs")
    options = parser.parse_args()
    served = options.database != "sqlite"
    if options.messages < 100:
        parser.error("--messages must be at least 100")
    if options.batch < 10:
        parser.error("--batch must be at least 10")
    if not 0.1 <= options.side_share <= 1:
        parser.error("--side-share must be from 0.1 to 1")
    if not served and (options.cuts or options.server_crashes):
        parser.error("SQLite has no server to crash and no connections to cut")
    if options.keep and options.keep.exists():
        parser.error(
            f"--keep: {options.keep} exists, and its journals would be taken for this run's"
        )
    try:
        databases.require(options.database)
    except Unavailable as reason:
        parser.error(f"cannot run on {options.database}: {reason}")
    if options.freezes is None:
        options.freezes = 2 + options.kills // 8
    if options.cuts is None:
        options.cuts = options.freezes * served
    if options.server_crashes is None:
        options.server_crashes = int(served)
    return options


def set_up(url, folder, side_share):
    actors = {
        "TURN_TIMEOUT": rules.TURN_TIMEOUT,
        "CLAIM_TTL": rules.CLAIM_TTL,
        "RETRY_BACKOFF": 0.02,
        "POLL_INTERVAL": 0.1,
        "CARRY": ["tests.chaos.senders.carrier"],
        "TELEMETRY": True,
        "ENCRYPTION_KEYS": rules.KEYS,
    }
    apps = ["django.contrib.auth", "django.contrib.contenttypes", "django_actors", "tests.chaos"]
    tasks = {"default": {"BACKEND": "django_actors.tasks.Backend"}}
    settings = {"INSTALLED_APPS": apps, "CHAOS_FOLDER": str(folder), "TASKS": tasks}
    settings["CHAOS_SIDE_SHARE"] = side_share
    os.environ.update(environment.for_child(url, actors=actors, settings=settings))
    django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0)


def run(options, server):
    """The figures, and each check's findings."""
    from tests.chaos.checker import PROPERTIES
    from tests.chaos.conductor import Conductor, Stalled
    from tests.chaos.evidence import Evidence
    from tests.chaos.supervisor import Supervisor

    began, used = time.monotonic(), sum(os.times()[:4])
    with Supervisor(options, BREAKS.get(options.broken)) as supervisor:
        conductor = Conductor(options, server, supervisor)
        try:
            conductor.run()
        except Stalled as stalled:
            supervisor.findings.append(str(stalled))
    rested = time.monotonic()
    evidence = Evidence()
    findings = {check.__name__.replace("_", " "): list(check(evidence)) for check in PROPERTIES}
    findings["steady worker stays flat"] = list(conductor.vitals.findings())
    findings["no process failed or stalled"] = supervisor.findings
    if cluster := conductor.cluster:
        findings["every node was in use"] = cluster.findings()
    faults = conductor.counts + supervisor.counts
    figures = {
        "database": options.database,
        "seed": str(options.seed),
        "the side-loads' share of the time": f"{options.side_share:.0%}",
        **evidence.figures(),
        **{name: faults[name] for name in FAULTS},
        **(cluster.figures() if cluster else {}),
        **conductor.vitals.figures(),
        "seconds to run": round(rested - began),
        "seconds to check": round(time.monotonic() - rested),
        "CPU seconds, without the server's": round(sum(os.times()[:4]) - used),
    }
    return figures, findings


def report(figures, findings):
    for name, value in figures.items():
        yield f"{name:<34}{format(value, ',') if isinstance(value, int) else value:>22}"
    yield ""
    for name, found in findings.items():
        yield f"FAILED  {name} ({len(found):,})" if found else f"ok      {name}"
        yield from (f"          {finding}" for finding in found[:SHOWN])


def main():
    options = parse()
    with ExitStack() as stack:
        scratch = stack.enter_context(Workspace("chaos")).path.resolve()
        folder = (options.keep or scratch / "journals").absolute()
        folder.mkdir(parents=True)
        if options.database == "sqlite":
            server = None
            url = f"sqlite:///{quote(str(scratch))}/bank.sqlite3?transaction_mode=IMMEDIATE"
            url += f"&init_command={quote('PRAGMA journal_mode=WAL')}"
        else:
            # Never a server that the environment names: this one gets killed.
            server = SERVERS[options.database](durable=not options.no_sync)
            url = stack.enter_context(server).url
        set_up(url, folder, options.side_share)
        figures, findings = run(options, server)
    sys.stdout.writelines(f"{line}\n" for line in report(figures, findings))
    return int(any(findings.values()))


if __name__ == "__main__":
    sys.exit(main())
