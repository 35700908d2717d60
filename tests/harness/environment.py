"""How `tests.settings` learns its database and overrides, in this process or in a child."""

import json
import os
from urllib.parse import parse_qsl, unquote, urlsplit

DATABASE_URL = "ACTORS_TEST_DATABASE_URL"
OVERRIDES = "ACTORS_TEST_OVERRIDES"
MEMORY_URL = "sqlite:///:memory:"

ENGINES = {
    "sqlite": "django.db.backends.sqlite3",
    "postgres": "django.db.backends.postgresql",
    "postgresql": "django.db.backends.postgresql",
    "mariadb": "django.db.backends.mysql",
    "mysql": "django.db.backends.mysql",
    "galera": "tests.harness.balanced",
}


def database(url=None):
    """An entry for DATABASES. The URL's query gives OPTIONS; `sqlite:////a/b` is the file /a/b."""
    parts = urlsplit(url or os.environ.get(DATABASE_URL, MEMORY_URL))
    if parts.scheme not in ENGINES:
        raise ValueError(f"A database URL starts with one of {list(ENGINES)}: {parts.scheme!r}.")
    return {
        "ENGINE": ENGINES[parts.scheme],
        "NAME": unquote(parts.path.removeprefix("/")),
        "USER": unquote(parts.username or ""),
        "PASSWORD": unquote(parts.password or ""),
        "HOST": parts.hostname or "",
        "PORT": parts.port or "",
        "OPTIONS": dict(parse_qsl(parts.query)),
    }


def overrides():
    return {"actors": {}, "database": {}, "settings": {}} | json.loads(
        os.environ.get(OVERRIDES, "{}")
    )


def for_child(url, *, actors=None, database=None, settings=None):
    """The variables that set a process up on `url`.

    `actors` is merged into DJANGO_ACTORS and `database` into DATABASES["default"]. `settings`
    replaces whole settings. All three must be JSON.
    """
    return {
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        DATABASE_URL: url,
        OVERRIDES: json.dumps(
            {"actors": actors or {}, "database": database or {}, "settings": settings or {}}
        ),
    }
