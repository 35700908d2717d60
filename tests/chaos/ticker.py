"""A line on stderr now and then, so that the log of a long run shows how far it has got."""

import sys
import time

EVERY = 30

_began = _last = time.monotonic()


def is_due():
    return time.monotonic() - _last >= EVERY


def say(text):
    global _last  # noqa: PLW0603
    _last = time.monotonic()
    sys.stderr.write(f"{(_last - _began) / 60:6.1f} min: {text}\n")
    sys.stderr.flush()
