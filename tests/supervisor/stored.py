"""Read what the database says about the work that the tests enqueue."""

from django_actors.models import Delivery, Message
from tests.harness.concurrency import eventually


def wait_until_all_is_done(timeout=30):
    def unfinished():
        deliveries = Delivery.objects.filter(status__in=["pending", "in_flight"])
        return deliveries.exists() or Message.objects.filter(status="pending").exists()

    eventually(lambda: not unfinished(), timeout, interval=0.05)


def result_of(sent):
    """Wait until a message has completed, and return its result."""
    eventually(lambda: sent.outcome().status == "completed", 30, interval=0.05)
    return sent.outcome().result


def deliveries():
    """Each delivery's status, attempts and number of recorded failures, oldest first."""
    rows = Delivery.objects.order_by("pk")
    return [(row.status, row.attempts, len(row.failures or [])) for row in rows]
