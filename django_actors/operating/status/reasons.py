"""Why deliveries wait. Each record's text is a sentence, for the admin and the shell alike."""

from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from django.utils.translation import gettext as _

from django_actors.operating.status.figures import Count, from_now

#: How many fairness keys, or heads of order keys, a reason names.
MOST_NAMED = 5


@dataclass(frozen=True, slots=True)
class Reason:
    channel: str
    #: Its kind, for scripts.
    reason: str = field(init=False)


@dataclass(frozen=True, slots=True)
class Paused(Reason):
    reason: str = field(default="paused", init=False)
    since: datetime

    def __str__(self) -> str:
        return _("It was paused %(when)s.") % {"when": from_now(self.since)}


@dataclass(frozen=True, slots=True)
class AtCap(Reason):
    reason: str = field(default="max_in_flight", init=False)
    limit: int
    in_flight: int

    def __str__(self) -> str:
        words = _("The cap is reached: %(in_flight)s of %(limit)s in flight.")
        return words % {"in_flight": f"{self.in_flight:,}", "limit": f"{self.limit:,}"}


@dataclass(frozen=True, slots=True)
class AtRate(Reason):
    reason: str = field(default="rate", init=False)
    limit: str

    def __str__(self) -> str:
        return _("The rate of %(limit)s is used up.") % {"limit": self.limit}


@dataclass(frozen=True, slots=True)
class AtKeyRate(Reason):
    reason: str = field(default="rate_per_key", init=False)
    limit: str
    count: Count
    fairness_keys: tuple[str, ...]

    def __str__(self) -> str:
        keys = [*map(repr, self.fairness_keys)]
        if self.count.value > len(keys):
            keys.append(_("%(count)s in all") % {"count": self.count})
        words = _("The rate of %(limit)s for each fairness key is used up by %(keys)s.")
        return words % {"limit": self.limit, "keys": ", ".join(keys)}


@dataclass(frozen=True, slots=True)
class Head:
    """The delivery that goes first for its order key, and how many are held behind it."""

    delivery_id: UUID
    order_key: str
    status: str
    attempts: int
    held: Count


@dataclass(frozen=True, slots=True)
class HeldInOrder(Reason):
    reason: str = field(default="order_key", init=False)
    count: Count
    heads: tuple[Head, ...]

    def __str__(self) -> str:
        words = _("%(count)s held behind an earlier delivery with the same order key.")
        return words % {"count": self.count}


@dataclass(frozen=True, slots=True)
class BetweenAttempts(Reason):
    reason: str = field(default="retry_or_snooze", init=False)
    count: Count
    first_due_at: datetime

    def __str__(self) -> str:
        words = _("%(count)s put off by a failure or a snooze. The first is due %(when)s.")
        return words % {"count": self.count, "when": from_now(self.first_due_at)}
