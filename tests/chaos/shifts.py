"""When the mills, the clerk, the shipper and the porter work: always, unless `--side-share` says.

They go by the clock, and take about one core. On a small machine that slows the callers a lot.
"""

import time

from django.conf import settings

from tests.chaos import journal

_PERIOD = 60
_began = time.monotonic()


def is_on():
    return (time.monotonic() - _began) % _PERIOD < settings.CHAOS_SIDE_SHARE * _PERIOD


def wait(seconds=0):
    """For that long and for the next shift, unless the run comes to rest."""
    until = time.monotonic() + seconds
    while not (time.monotonic() >= until and is_on()) and not journal.is_resting():
        time.sleep(0.1)
