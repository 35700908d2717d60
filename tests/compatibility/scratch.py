"""An empty database beside the configured one, with Django's connection pointed at it."""

import contextlib
import os
import secrets
import tempfile
from urllib.parse import quote, urlsplit

from django.db import connection

from tests.harness import environment


@contextlib.contextmanager
def database():
    """Yield the new database's URL, for child processes."""
    url = urlsplit(os.environ[environment.DATABASE_URL])
    with _file() if connection.vendor == "sqlite" else _on_server() as name:
        usual = connection.settings_dict["NAME"]
        _connect_to(name)
        try:
            yield f"{url.scheme}://{url.netloc}/{quote(name)}?{url.query}"
        finally:
            _connect_to(usual)


def _connect_to(name):
    connection.close()
    connection.settings_dict["NAME"] = name


@contextlib.contextmanager
def _file():
    with tempfile.TemporaryDirectory(prefix="django-actors-release-") as folder:
        yield f"{folder}/actors.sqlite3"


@contextlib.contextmanager
def _on_server():
    name = f"test_actors_{secrets.token_hex(4)}"
    with connection._nodb_cursor() as cursor:
        cursor.execute(f"CREATE DATABASE {name}")
    try:
        yield name
    finally:
        with connection._nodb_cursor() as cursor:
            cursor.execute(f"DROP DATABASE {name}")
