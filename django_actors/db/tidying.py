from django.conf import settings
from django.db import connections, reset_queries


def tidy_connections() -> None:
    """Between jobs, do what Django does between requests, but keep healthy connections."""
    if settings.DEBUG:
        reset_queries()
    for connection in connections.all(initialized_only=True):
        if connection.settings_dict["OPTIONS"].get("pool"):
            connection.close()
        elif connection.errors_occurred and connection.connection is not None:
            if connection.is_usable():
                connection.errors_occurred = False
            else:
                connection.close()
