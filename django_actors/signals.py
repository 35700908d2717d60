"""The signals that the library sends when a message or a delivery ends.

Each is sent after the commit that stored the end. An exception in a receiver is only logged.
"""

from django.dispatch import Signal

__all__ = ["delivery_finished", "message_finished"]

#: A message ended. The sender is the actor's class, or None where this process lacks it.
#: Arguments: ``request_id``, ``actor_type``, ``actor_id``, ``operation``, ``outcome``.
message_finished = Signal()

#: A delivery ended. The sender is the ``Delivery`` model.
#: Arguments: ``delivery_id``, ``channel``, ``recipient``, ``status``, ``result``, ``error``.
delivery_finished = Signal()
