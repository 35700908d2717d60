"""Work out how long to wait: `backoff` between retries, and `Deadline` between polls.

Both add random jitter, so that processes which failed together do not all try again together.
"""

import random
import time


def backoff(failures: int, first: float, longest: float) -> float:
    """Return the seconds to wait after this many failures in a row.

    The wait is `first` seconds after one failure, and doubles up to `longest`. Up to a quarter is
    then taken off at random.
    """
    return min(first * 2.0 ** min(failures - 1, 60), longest) * random.uniform(0.75, 1)


class Deadline:
    """A time limit that starts now, and the sleeps of a loop that polls until then.

    All times are in seconds, on the monotonic clock.
    """

    def __init__(self, seconds: float) -> None:
        self.start = time.monotonic()
        self.seconds = seconds
        self._slept = 0.0

    @property
    def elapsed(self) -> float:
        # In a project's tests freezegun may stop the monotonic clock. Counting the time slept
        # ensures that a wait still ends.
        return max(time.monotonic() - self.start, self._slept)

    @property
    def remaining(self) -> float:
        return max(0.0, self.seconds - self.elapsed)

    def pause(self, longest: float) -> bool:
        """Sleep for `next_pause(longest)`. Return False, without sleeping, if the time is up."""
        return self.sleep(self.next_pause(longest))

    def next_pause(self, longest: float) -> float:
        """Return how long to sleep before the next poll: at most `longest`, or the time left.

        The pause is up to a tenth of the time waited so far, so a quick result is seen quickly and
        a long wait polls rarely.
        """
        return min(
            min(0.0005 + self.elapsed / 10, longest) * random.uniform(0.5, 1), self.remaining
        )

    def sleep(self, seconds: float) -> bool:
        """Sleep, but not past the deadline. Return False, without sleeping, if the time is up."""
        remaining = self.remaining
        if remaining:
            time.sleep(min(seconds, remaining))
            self._slept += seconds
        return remaining > 0
