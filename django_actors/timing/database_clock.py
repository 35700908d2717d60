"""Work out a database's time between two readings of its clock, and detect jumps of that clock.

`clock.py` keeps one `DatabaseClock` for each database, and takes the readings. A reading is kept as
an *offset*: the database's time minus `time.monotonic()`. Nobody can set the monotonic clock, so
this host's wall clock may be wrong, or be changed, without affecting the result.

The database's own clock can be changed too (on SQLite it is the host's clock). A large change is a
*jump*. A jump may be a mistake or the correction of a mistake, and only waiting can tell. So the
new time *settles* once it has lasted `SETTLING` seconds. Until then nothing comes due or expires.
After a forward jump, deleting goes by the old time for longer still.

All times here are in seconds. The state is replaced as a whole, so threads need no lock.
"""

import time
from typing import NamedTuple

#: The host's clock is used as it is while it is within this much of the database's.
TOLERANCE = 0.1
#: A larger change of the database's clock is a jump. A smaller change is followed at once.
JUMP = 5.0
#: How long the time after a jump must last before it is trusted.
SETTLING = 10.0
#: After the clock jumps an hour ahead, retention and expiry go by the old time for an hour, in case
#: the jump was an error. After a larger jump they do so for longer, but at most for this long.
LONGEST_DELETION_DELAY = 86_400.0

#: The interval between readings: normally, while the host's clock is far off, and after a jump.
_READ_EVERY = 60.0
_READ_EVERY_WHEN_HOST_DISAGREES = 5.0
_READ_EVERY_WHILE_SETTLING = 0.25
#: A change of the host's wall clock by this much calls for a new reading.
_HOST_STEP = 1.0


class _OffsetBeforeJump(NamedTuple):
    """The offset before a forward jump. Deleting uses it until the monotonic time `until`."""

    offset: float
    until: float


class _State(NamedTuple):
    """The last reading, and what is remembered about jumps."""

    #: The database's time minus the monotonic clock's, at the last reading.
    offset: float
    #: How long that reading took. The true offset may be this much larger.
    margin: float
    #: The monotonic time of the last reading.
    read_at: float
    #: The host's wall clock minus the monotonic clock, at the last reading.
    host_offset: float
    #: The last offset that was trusted. It differs from `offset` only while a jump settles.
    settled_offset: float
    #: The monotonic time of the jump that is settling, or None.
    jumped_at: float | None = None
    offsets_before_jumps: tuple[_OffsetBeforeJump, ...] = ()


class DatabaseClock:
    """One database's clock as this process knows it. `host_time` is the host's wall clock."""

    def __init__(self) -> None:
        self._state: _State | None = None
        #: Counts the jumps that this process has seen, in either direction.
        self.jumps = 0

    @property
    def has_reading(self) -> bool:
        return self._state is not None

    @property
    def is_settled(self) -> bool:
        return self._state is None or self._state.jumped_at is None

    def needs_reading(self, host_time: float) -> bool:
        """Return whether the last reading is too old, or the host's clock has changed since."""
        state, monotonic = self._state, time.monotonic()
        if state is None or abs(host_time - monotonic - state.host_offset) > _HOST_STEP:
            return True
        if state.jumped_at is not None:
            interval = _READ_EVERY_WHILE_SETTLING
        elif abs(state.offset - state.host_offset) + state.margin > JUMP:
            interval = _READ_EVERY_WHEN_HOST_DISAGREES
        else:
            interval = _READ_EVERY
        return not 0 <= monotonic - state.read_at < interval

    def record(self, database_time: float, asked_at: float, host_time: float) -> float:
        """Store a reading of the database's clock, and return the size of the jump it shows, or 0.

        Call this as soon as the answer arrives. `asked_at` is the monotonic time of the question.
        """
        last, monotonic = self._state, time.monotonic()
        # The database read its clock at some moment between the question and the answer, so its
        # true offset from the monotonic clock lies between these two.
        min_offset, max_offset = database_time - monotonic, database_time - asked_at
        margin = max_offset - min_offset
        new = _State(
            min_offset, margin, monotonic, host_time - monotonic, settled_offset=min_offset
        )
        if last is None:
            self._state = new
            return 0

        def agrees_with(offset: float) -> bool:
            """True if this reading is within `JUMP` of an earlier offset, given both margins."""
            return min_offset - last.margin - JUMP <= offset <= max_offset + JUMP

        if agrees_with(last.offset):
            # Keep the old offset as far as this reading allows, so that the time does not move back
            # and forth with each statement's latency.
            offset, jumped_at = min(max(last.offset, min_offset), max_offset), last.jumped_at
        else:
            offset, jumped_at = min_offset, monotonic
            self.jumps += 1
        offsets_before_jumps = tuple(
            old for old in last.offsets_before_jumps if old.until > monotonic
        )
        if jumped_at is None or agrees_with(last.settled_offset):
            # There was no jump, or the clock has been put back.
            settled_offset, jumped_at = offset, None
        elif monotonic - jumped_at < SETTLING:
            settled_offset = last.settled_offset
        else:
            # The jump has settled. If it went backwards, `until` has passed already.
            until = monotonic + min(offset - last.settled_offset, LONGEST_DELETION_DELAY)
            offsets_before_jumps += (_OffsetBeforeJump(last.settled_offset, until),)
            settled_offset, jumped_at = offset, None
        self._state = new._replace(
            offset=offset,
            settled_offset=settled_offset,
            jumped_at=jumped_at,
            offsets_before_jumps=offsets_before_jumps,
        )
        return 0 if agrees_with(last.offset) else offset - last.offset

    def now(self, host_time: float, *, keep_old_time: bool) -> float | None:
        """Return the database's time, or None if `host_time` agrees with it and can be used.

        While a jump settles, the answer is the later of the old and the new time, since a row that
        is stamped too early would be deleted too early. A worker passes `keep_old_time` to
        get the old time: a worker starts nothing while a jump settles, so all the work that it is
        finishing began under the old time.
        """
        state, monotonic = self._state, time.monotonic()
        if state is None:
            return None
        offset = state.settled_offset if keep_old_time else max(state.offset, state.settled_offset)
        agrees = -TOLERANCE <= host_time - monotonic - offset <= state.margin + TOLERANCE
        return None if agrees else monotonic + offset

    def time_before_jumps(self) -> float | None:
        """Return the earliest time that may be right, or None if no recent jump is in question."""
        state, monotonic = self._state, time.monotonic()
        if state is None:
            return None
        offsets = [old.offset for old in state.offsets_before_jumps if old.until > monotonic]
        if state.jumped_at is not None:
            offsets += [state.offset, state.settled_offset]
        return monotonic + min(offsets) if offsets else None
