"""The thread executor: run a send on the calling thread, and leave the thread fit for the next.

A *send* is one call of a channel's function, or one attempt at a task. The calling thread belongs
to a channel's pool in the worker process, or is the main thread of a child process.
"""

from django_actors.db.connection_state import reset_connections, watch_connections
from django_actors.deliveries.outcomes import name_of
from django_actors.deliveries.send import Send
from django_actors.logs import worker_logger as logger


def send_in_thread(send: Send) -> None:
    """Set the send's verdict, and undo whatever the send did to the database connections."""
    watch_connections()
    send.run()
    reset_connections_after(send)


def reset_connections_after(send: Send, *, keep_iterators: bool = False) -> None:
    """Reset this thread's connections, and log it if that loses writes of the send's."""
    if reset_connections(keep_iterators=keep_iterators):
        logger.error(
            "%s left a transaction open. The transaction has been rolled back.",
            name_of(send.records[0]),
        )
