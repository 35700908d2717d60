"""Files that record what a process meant and saw, and that outlive its SIGKILL."""

import io
import json
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from django.conf import settings

_BLOCK = 64 * 1024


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


def _open(name):
    path = folder() / f"{name}.journal"
    return path.open("rb") if path.exists() else io.BytesIO()


def _parse(lines):
    for line in lines:
        with suppress(json.JSONDecodeError):
            yield json.loads(line)


def read(name):
    with _open(name) as file:
        yield from _parse(file)


def read_backwards(name):
    with _open(name) as file:
        end, cut = file.seek(0, os.SEEK_END), b""
        while end:
            start = file.seek(max(0, end - _BLOCK))
            # A journal starts with a newline, so nothing is left over at the end.
            cut, *lines = (file.read(end - start) + cut).split(b"\n")
            yield from _parse(reversed(lines))
            end = start
