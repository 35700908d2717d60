"""What the tests of reminders share."""

from datetime import timedelta

from django_actors.testing import drain
from tests.lifecycle.actors import turn

TICK, MINUTE, HOUR, DAY = (
    timedelta(**{unit: 1}) for unit in ("microseconds", "minutes", "hours", "days")
)


def remind(actor, label="ring", **options):
    turn(actor, lambda self: self.remind(self.ring, **options)(label))


def rung_after(clock, actor, wait):
    clock.shift(wait)
    drain()
    return actor.snapshot().rung


def cancel(self):
    return self.cancel_reminder("ring")


def move(self):
    self.remind(self.ring, name="ring", after=HOUR)("moved")
