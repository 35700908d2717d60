"""Files that record what a process meant and saw, and that outlive its SIGKILL."""

import json
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from django.conf import settings


def folder():
    return Path(settings.CHAOS_FOLDER)


def rest():
    """Tell every process that the faults are over."""
    (folder() / "resting").touch()


def is_resting():
    return (folder() / "resting").exists()


@cache
def _descriptor(name):
    return os.open(folder() / f"{name}.journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def write(name, event, **fields):
    # The newline comes first, so that a write torn by a kill spoils no later one.
    record = {"event": event, "at": time.monotonic(), **fields}
    os.write(_descriptor(name), f"\n{json.dumps(record)}".encode())


def _lines(name):
    path = folder() / f"{name}.journal"
    return path.read_bytes().splitlines() if path.exists() else []


def _parse(lines):
    for line in lines:
        with suppress(json.JSONDecodeError):
            yield json.loads(line)


def read(name):
    return _parse(_lines(name))


def read_backwards(name):
    return _parse(reversed(_lines(name)))
