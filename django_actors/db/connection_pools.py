"""Connect directly to the databases, in a project that uses Django's option `"pool"`."""

from django.db import connections


def leave_connection_pools() -> None:
    """Make this thread's connections bypass the pools, which other threads may have emptied."""
    for alias in _pooled_aliases():
        connection = connections[alias]
        options = {k: v for k, v in connection.settings_dict["OPTIONS"].items() if k != "pool"}
        # All threads share the original dictionary, so this connection gets a changed copy.
        connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}


def close_connections_and_pools() -> None:
    """Close this thread's connections, and their pools. A pool opens again when it is needed."""
    for connection in connections.all(initialized_only=True):
        connection.close()
        if hasattr(connection, "close_pool"):
            connection.close_pool()


def stop_pooling() -> None:
    """Close the pools of a process that needs one connection at most, and open none again.

    A pool keeps several connections open, even while nothing uses them.
    """
    close_connections_and_pools()
    for alias in _pooled_aliases():
        # Two aliases may share one dictionary of options.
        connections.settings[alias]["OPTIONS"].pop("pool", None)


def _pooled_aliases() -> list[str]:
    return [alias for alias, entry in connections.settings.items() if entry["OPTIONS"].get("pool")]
