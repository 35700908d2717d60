"""Tell whether an exception came from a signal handler, and not from the code that was running.

A handler can raise in the middle of any code: on Ctrl-C, or when a server such as gunicorn ends a
request that has taken too long. The library lets such an exception through to its caller, and does
not record it as a failure of the operation that happened to be running.
"""

import inspect
import signal
from itertools import pairwise
from traceback import walk_tb
from types import FrameType


def is_from_signal(error: BaseException) -> bool:
    """Return whether the exception's traceback passes through a signal handler.

    A handler's frame is recognised by two adjacent arguments: a signal number and a frame.
    """
    for frame, _ in walk_tb(error.__traceback__):
        names, varargs_name, _, values = inspect.getargvalues(frame)
        extra = values.get(varargs_name or "")
        arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
        for number, given in pairwise(arguments):
            if isinstance(given, FrameType) and type(number) is int and 0 < number < signal.NSIG:
                # Code that times itself out with its own alarm has restored the old handler by now.
                # If no handler is installed any more, an ordinary `Exception` is therefore that
                # code's own failure.
                return not isinstance(error, Exception) or callable(signal.getsignal(number))
    return False
