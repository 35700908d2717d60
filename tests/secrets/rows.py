"""The secrets that the tests store, and helpers that search the database's rows for them."""

import re
from base64 import b64encode, urlsafe_b64encode
from functools import partial

from django.db import connection
from pydantic import SecretBytes, SecretStr

from django_actors.testing import drain
from tests.secrets.actors import Grant, Login, Safe

OLD, NEW = (urlsafe_b64encode(letter * 32).decode() for letter in (b"o", b"n"))
MASK = "**********"
PLAIN = "hunter2-hunter2"
SECRET, OTHER = SecretStr(PLAIN), SecretStr("another")
LOGIN, GRANT = Login(user="ann", password=SECRET), Grant(SecretBytes(PLAIN.encode()))

safe = Safe.ref("s")


def plant():
    """Leaves a secret in each column that can hold one."""
    safe.put.using(idempotency_key="put")(SECRET)
    safe.add.using(reply_to=partial(safe.heard, bound=SECRET)).enqueue(LOGIN)
    safe.connect(LOGIN)
    safe.repeat(SECRET)
    safe.put.using(run_after="30m").enqueue(SECRET)
    safe.fail.enqueue(SECRET)
    drain()


def stored_state():
    with connection.cursor() as cursor:
        cursor.execute("SELECT state FROM django_actors_instance WHERE actor_id = 's'")
        return cursor.fetchone()[0]


def tokens(text):
    return re.findall(r"gAAAA[\w=-]+", text)


def has_plain(text):
    return PLAIN in text or b64encode(PLAIN.encode()).decode() in text


def is_masked(text):
    return MASK in text and not has_plain(text) and not tokens(text)
