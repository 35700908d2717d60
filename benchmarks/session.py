"""Runs the chosen parts on one database, and prints and saves each as it ends."""

import sys
import time
import traceback

import psutil
from django.utils.module_loading import import_string

from benchmarks import figures, machine
from benchmarks.catalogue import (
    BACKGROUND,
    CONTENDERS,
    DATABASES,
    DISTANT,
    EXTRAS,
    HASHES,
    INTERFACES,
    ISOLATION,
    PARTS,
    PEERS,
    POOLED,
    PRESSURE,
    ROWS,
    SETTINGS,
    STRESS,
    TASKS_DB_SETTINGS,
)
from benchmarks.stage import open_stage
from tests.harness.server import Unavailable


def run(database, options):
    parts = options.only or [
        *ROWS,
        *{"postgres": EXTRAS, "mariadb": ["growth", "idle"]}.get(database, []),
        *STRESS,
        # MariaDB takes 25 minutes to fill the table.
        *(HASHES if database == "postgres" else ()),
        *BACKGROUND,
        *ISOLATION,
        *(PRESSURE if database != "sqlite" else ()),
        # Last, because their actor type stays registered in this process.
        *INTERFACES,
    ]
    with_peers = database == "postgres" and set(parts) & set(ROWS)
    in_rows = [name for name in options.contender if with_peers or name == "actors"]
    in_tasks = [name for part in parts for name in PEERS.get(part, [])]
    names = [name for name in options.contender if name in in_rows + in_tasks]
    settings = TASKS_DB_SETTINGS if "tasks-db" in names else SETTINGS
    failed = False
    with open_stage(database, options, settings) as stage:
        stage.contenders = contenders = {name: _contender(name, stage) for name in names}
        packages = (contender.package for contender in contenders.values())
        versions = machine.versions(dict.fromkeys(filter(None, packages)))
        for part in parts:
            busy, began = psutil.cpu_percent(1), time.monotonic()
            try:
                found = _measure(part, stage, [contenders[name] for name in in_rows])
            except Exception:
                print(f"\n{DATABASES[database]}: {part} FAILED\n{traceback.format_exc()}")
                failed = True
                continue
            if not found:
                continue
            took = f"{time.monotonic() - began:.0f} s, {busy:.0f}% busy before it"
            print(f"\n{DATABASES[database]}: {part} ({took})\n{figures.table(found)}", flush=True)
            figures.save(
                options.results,
                database,
                part,
                found,
                scale=options.scale,
                repeats=options.repeats,
                busy=busy,
                hardware=machine.hardware(),
                versions=versions,
            )
    sys.exit(failed)


def _contender(name, stage):
    try:
        contender = import_string(f"benchmarks.contenders.{CONTENDERS[name]}")(stage)
    except ModuleNotFoundError as missing:
        sys.exit(f"{name} needs {missing.name}. Use `make bench`, or pass --no-peers.")
    try:
        contender.install()
    except Unavailable as missing:
        sys.exit(f"Cannot run {name}: {missing}. Install it, or leave it out with --contender.")
    return contender


def _measure(part, stage, contenders):
    if part in {*STRESS, *HASHES, *DISTANT, *ISOLATION} and not stage.server:
        print(f"\nSkipped {part}: it needs a database server.")
        return []
    if part in POOLED and stage.name != "postgres":
        print(f"\nSkipped {part}: it needs PostgreSQL.")
        return []
    if function := PARTS.get(part):
        return import_string(f"benchmarks.parts.{function}")(stage)
    return import_string("benchmarks.parts.rows.measure")(part, stage, contenders)
