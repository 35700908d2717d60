"""The actor types, channels and schedules that the project's code has declared in this process.

The database stores only names: an actor type, an operation, a channel. The engines look those names
up here to find the code to run. The registries are filled at start-up, when `apps.py` imports each
installed app's `actors.py`, and they never touch the database. During a deploy two processes can
have different code, so a stored name may be missing here.

- `actors`: the actor classes, by their stored names.
- `operations`: an actor's `@operation` and `@query` methods, and their arguments in stored form.
- `channels`: the functions that send deliveries, and their options.
- `payloads`: how a channel's payloads and results are converted to JSON and back.
- `recipients`: how a delivery's recipient is matched when that recipient is erased.
- `schedules`: what `django_actors.schedule()` has declared.
- `introspection`: reading a project's type hints, and recognizing a reloaded module.
"""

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
