"""What the recorded work comes to, once it has all been done."""

from datetime import timedelta

from django_actors.models import Delivery, Instance
from tests.compatibility.actors import RECORDED_AT

#: By now every retry and scheduled row is due, and so is each reminder.
NEXT_MORNING = RECORDED_AT + timedelta(hours=20)

LINES = {
    "pruned": ["long ago"],
    "finished": ["called", "completed"],
    "Ü": ["Ü"],
    "ü": ["ü"],
    "u": ["u"],
    "u ": ["u "],
    "blocked": ["retrying", "parked", "woken", "last"],
    "rejoined": ["ahead", "rejoined", "behind"],
    "suspected": ["suspect", "bystander"],
    "marked": ["before", "interrupted"],
    "new": ["first", "second", "scheduled"],
    "reminded": ["once", "every", "cron"],
    "owing": ["forwarded"],
    "owed": ["completed: 1"],
    "reporting": ["reported"],
    "told": [
        "completed: 1",
        "rejected: 'closed'",
        "reported success: by hand",
        "dead dead: refused",
    ],
    "posting": ["posted success: sent"],
}

#: Status, attempts and result, by key. A digest's result lists what went with it.
DELIVERIES = {
    "success": ("success", 1, {"z": [1, 1.0, True, None], "a": {"é": 2**70}}),
    "reported": ("success", 1, "by hand"),
    "dead": ("dead", 1, None),
    "suppressed": ("suppressed", 1, None),
    "cancelled": ("suppressed", 0, None),
    "retrying": ("success", 2, "sent"),
    "sealed 1": ("success", 2, ["sealed 1", "sealed 2"]),
    "sealed 2": ("success", 2, ["sealed 1", "sealed 2"]),
    "held": ("in_flight", 0, None),
    "lapsed": ("success", 1, "sent"),
    "lapsed digest 1": ("success", 1, ["lapsed digest 1", "lapsed digest 2"]),
    "lapsed digest 2": ("success", 1, ["lapsed digest 1", "lapsed digest 2"]),
    "waiting": ("success", 1, "sent"),
    None: ("success", 1, "sent"),
    "scheduled": ("success", 1, "sent"),
    "expiring": ("suppressed", 0, None),
    "unsealed 1": ("success", 1, ["unsealed 1", "unsealed 2"]),
    "unsealed 2": ("success", 1, ["unsealed 1", "unsealed 2"]),
    "paused": ("pending", 0, None),
}


def lines():
    """What each logbook holds now, in the form of `LINES`."""
    books = Instance.objects.filter(actor_type="Logbook")
    return {book.actor_id: book.state["lines"] for book in books if (book.state or {}).get("lines")}


def deliveries():
    """The same for `DELIVERIES`."""
    rows = Delivery.objects.all()
    return {row.idempotency_key: (row.status, row.attempts, row.result) for row in rows}
