"""The library's tables. A project may read them, and changes them only through the library.

`__all__` lists the public models. The others are imported so that Django registers them.
"""

from django_actors.models import gate, key_hash, logout, pruned_key, vacancy  # noqa: F401
from django_actors.models.delivery import Delivery, PausedChannel
from django_actors.models.message import Instance, Message
from django_actors.models.workers import Schedule, Worker

__all__ = ["Delivery", "Instance", "Message", "PausedChannel", "Schedule", "Worker"]
