"""What a caller holds: references to actors, to their operations and to messages.

This layer authorizes, calls a service, and turns its records into results and exceptions.
"""

from django_actors.reference.actors import ActorReference, atomic, bulk
from django_actors.reference.handles import OperationHandle, reply_target
from django_actors.reference.messages import MessageReference, afind_by, find_by

__all__ = [
    "ActorReference",
    "MessageReference",
    "OperationHandle",
    "afind_by",
    "atomic",
    "bulk",
    "find_by",
    "reply_target",
]
