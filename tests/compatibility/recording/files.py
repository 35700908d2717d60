"""Run the scenes in this process, and write what they leave to files."""

import json
import re
import sys
from pathlib import Path

import time_machine
from django.core.serializers.json import DjangoJSONEncoder

import django_actors
from django_actors.models import Worker
from tests.compatibility import scratch, surface
from tests.compatibility.actors import RECORDED_AT
from tests.compatibility.recording import deliveries, dump, messages, writes
from tests.compatibility.surface import manual


def main(source, folder, part):
    source, folder = Path(source), Path(folder)
    if Path(django_actors.__file__).parents[1] != source:
        sys.exit(f"{django_actors.__file__} was imported, and not the package in {source}.")
    if part == "surface":
        public = manual.only_public(surface.describe(source), source)
        files = {"surface.json": _json_lines(public)}
    else:
        files = {f"{part}/{name}": text for name, text in _database().items()}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def _database():
    with scratch.database() as url, time_machine.travel(RECORDED_AT, tick=False):
        schema = dump.schema()
        held = messages.stage(url) | deliveries.stage()
        files = {
            "schema.sql": schema,
            "rows.sql": dump.rows(),
            "held.json": _json_lines(held),
            "writes.sql": writes.capture(),
        }
        workers = list(Worker.objects.order_by("pk").values_list("name", flat=True))
    # Imported here, since their project's secrets would add a warning to the surface's checks.
    from tests.compatibility.recording import features, rare

    files |= _further_rows("features", features) | _further_rows("rare", rare)
    return {name: _scrubbed(text, workers) for name, text in files.items()}


def _further_rows(name, scenes):
    """Run more scenes on a database of their own, and return the files for the folder `name`."""
    with scratch.database(), time_machine.travel(RECORDED_AT, tick=False):
        dump.schema()
        held = scenes.stage()
        return {f"{name}/rows.sql": dump.rows(), f"{name}/held.json": _json_lines(held)}


def _scrubbed(text, workers):
    """Remove this machine's name from workers' names, and its folders from tracebacks."""
    for number, name in enumerate(workers, 1):
        text = text.replace(name, f"worker-{number}")
    for root in sorted(filter(None, sys.path), key=len, reverse=True):
        text = text.replace(f'"{root}/', '"')
    if found := re.search(r'File \\*"/[^"]*|[\w.-]+:\d+:[0-9a-f]{8}\b', text):
        sys.exit(f"The recording still names this machine: {found[0]}")
    return text


def _json_lines(entries):
    encode = DjangoJSONEncoder().encode
    lines = [f"{json.dumps(name)}: {encode(value)}" for name, value in entries.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"
