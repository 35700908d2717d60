"""What this process knows how to run: actor types, their operations, and channels."""

from django_actors.registry.actors import ActorType, actor_types, find_operation, typed_result
from django_actors.registry.channels import Channel, channels, get_channel
from django_actors.registry.operations import Operation, Unrunnable

__all__ = [
    "ActorType",
    "Channel",
    "Operation",
    "Unrunnable",
    "actor_types",
    "channels",
    "find_operation",
    "get_channel",
    "typed_result",
]
