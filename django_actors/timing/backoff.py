"""How long to wait before trying again."""

import random
import time


def backoff(failures: int, first: float, longest: float) -> float:
    """Seconds to wait: doubled by each failure, capped, then cut by up to a quarter."""
    return min(first * 2.0 ** min(failures - 1, 60), longest) * random.uniform(0.75, 1)


class Deadline:
    """A time limit for a loop that polls."""

    def __init__(self, seconds: float) -> None:
        self.start = time.monotonic()
        self.seconds = seconds
        self._slept = 0.0

    @property
    def elapsed(self) -> float:
        # freezegun stops the monotonic clock too, and a wait must end all the same.
        return max(time.monotonic() - self.start, self._slept)

    @property
    def remaining(self) -> float:
        return max(0.0, self.seconds - self.elapsed)

    def pause(self, longest: float) -> bool:
        """Sleep a little, and longer as the wait goes on. False once the time is up."""
        return self.sleep(self.next_pause(longest))

    def next_pause(self, longest: float) -> float:
        return min(
            min(0.0005 + self.elapsed / 10, longest) * random.uniform(0.5, 1), self.remaining
        )

    def sleep(self, seconds: float) -> bool:
        remaining = self.remaining
        if remaining:
            time.sleep(min(seconds, remaining))
            self._slept += seconds
        return remaining > 0
