"""Tells an exception that a signal's handler raised from one that the running code raised."""

import inspect
import signal
from itertools import pairwise
from traceback import walk_tb
from types import FrameType


def is_from_signal(error: BaseException) -> bool:
    """A handler is known by its arguments: a signal's number, and the frame that it interrupted."""
    for frame, _ in walk_tb(error.__traceback__):
        names, rest, _, values = inspect.getargvalues(frame)
        extra = values.get(rest or "")
        arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
        for number, given in pairwise(arguments):
            if isinstance(given, FrameType) and type(number) is int and 0 < number < signal.NSIG:
                # Code that sets an alarm for itself has put the old handler back by now.
                return not isinstance(error, Exception) or callable(signal.getsignal(number))
    return False
