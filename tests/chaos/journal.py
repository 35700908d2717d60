"""Journals: files in which the chaos run's processes record what they intend and observe.

A journal has one JSON object on each line, and any number of processes may append to it. It is
outside the database, so neither a SIGKILL nor a rollback can undo a record. The checks read the
journals after the run, and a restarted process reads its own to find where it was.

This module also writes the occasional line on stderr that shows how far a long run has got.
"""

import io
import json
import os
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from django.conf import settings

#: The journal of the faults, and of the outages that they caused.
FAULTS = "faults"

_BLOCK_BYTES = 64 * 1024
_SECONDS_BETWEEN_STATUS_LINES = 30

_began = _last_status = time.monotonic()


def folder():
    """Return the run's folder, which holds the journals, the logs and the flag files."""
    return Path(settings.CHAOS_FOLDER)


def write(name, event, **fields):
    """Append a record to a journal. Its `at` is on the monotonic clock, which processes share."""
    record = {"event": event, "at": time.monotonic(), **fields}
    # The newline comes first, so that a write that a kill cuts short spoils no later record.
    os.write(_descriptor(name), f"\n{json.dumps(record)}".encode())


def read(name, event=None):
    """Yield a journal's records, oldest first. With `event`, yield only records of that event."""
    with _open(name) as file:
        yield from (record for record in _parse(file) if event in (None, record["event"]))


def read_backwards(name):
    """Yield a journal's records, newest first, without reading the whole file."""
    with _open(name) as file:
        end, partial_line = file.seek(0, os.SEEK_END), b""
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            # A journal starts with a newline, so no partial line is left after the last block.
            partial_line, *lines = (file.read(end - start) + partial_line).split(b"\n")
            yield from _parse(reversed(lines))
            end = start


def log_of(name):
    """Return the file with the output of the program of this name, and of all its restarts."""
    return folder() / f"{name}.log"


def read_log(name, start, end=None):
    with log_of(name).open("rb") as file:
        file.seek(start)
        return file.read(None if end is None else end - start).decode(errors="replace")


@cache
def _descriptor(name):
    return os.open(folder() / f"{name}.journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _open(name):
    path = folder() / f"{name}.journal"
    return path.open("rb") if path.exists() else io.BytesIO()


def _parse(lines):
    for line in lines:
        # The line may be empty, or cut short by a kill.
        with suppress(json.JSONDecodeError):
            yield json.loads(line)


def is_status_line_due():
    return time.monotonic() - _last_status >= _SECONDS_BETWEEN_STATUS_LINES


def write_status_line(text):
    global _last_status  # noqa: PLW0603
    _last_status = time.monotonic()
    sys.stderr.write(f"{(_last_status - _began) / 60:6.1f} min: {text}\n")
    sys.stderr.flush()
