"""The library's tables. A project may read them, and changes them only through the library.

`__all__` lists the public models. `key_hash` is imported so that Django registers its model.
"""

from django_actors.models import key_hash  # noqa: F401
from django_actors.models.deliveries import Delivery, PausedChannel
from django_actors.models.housekeeping import Schedule, Worker
from django_actors.models.mailbox import Instance, Message

__all__ = ["Delivery", "Instance", "Message", "PausedChannel", "Schedule", "Worker"]
