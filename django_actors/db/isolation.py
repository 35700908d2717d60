"""Keeps what one turn does to the connection apart from the transaction around it."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from types import TracebackType
from typing import Any

from django.db import connections

from django_actors.db.database import Database

logger = logging.getLogger("django_actors")

_NOISE = re.compile(r"'[^']*'|\"[^\"]*\"|`[^`]*`|--[^\n]*|/\*.*?\*/", re.DOTALL)
_WRITE = re.compile(
    r"(^|;)[\s(]*(INSERT|UPDATE|DELETE|REPLACE|MERGE|TRUNCATE|CREATE|ALTER|DROP|CALL|DO)\b"
    r"|[()]\s*(INSERT\s+INTO|UPDATE\s|DELETE\s+FROM)"
    r"|^\s*COPY\s[^;]*\bFROM\s+STDIN\b",
    re.IGNORECASE,
)


class TurnScope:
    """A savepoint that is only opened if the turn uses the connection, which most turns do not.

    It also drops the `on_commit` callbacks of a turn that fails, and keeps those of a turn that
    succeeds from raising into the code that commits.
    """

    def __init__(self, db: Database) -> None:
        self.db = db
        self.savepoint: str | None = None

    def __enter__(self) -> None:
        connection = self.db.connection
        self.callbacks = len(connection.run_on_commit)
        # Every cursor starts here. An execute wrapper would miss COPY and callproc().
        self._unhook = _replace(connection, "ensure_connection", self._open)

    def _open(self) -> None:
        self._unhook()
        self.db.connection.ensure_connection()
        if self.db.connection.in_atomic_block:
            self.savepoint = self.db.connection.savepoint()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._unhook()
        if not self.db.connection.in_atomic_block:
            return
        if error is None:
            self._keep()
        elif not (self.db.is_transient(error) or self.db.connection.closed_in_transaction):
            # After a deadlock or a lost connection there may be no savepoint to go back to.
            self._roll_back()

    def _keep(self) -> None:
        connection = self.db.connection
        if self.savepoint:
            connection.savepoint_commit(self.savepoint)
        if added := connection.run_on_commit[self.callbacks :]:
            # They run in the turn's context, and not in that of whoever happens to commit.
            context = copy_context()
            connection.run_on_commit[self.callbacks :] = [
                (savepoints, partial(run_logged, partial(context.run, callback)), robust)
                for savepoints, callback, robust in added
            ]

    def _roll_back(self) -> None:
        connection = self.db.connection
        del connection.run_on_commit[self.callbacks :]
        connection.needs_rollback = False
        if self.savepoint:
            try:
                connection.savepoint_rollback(self.savepoint)
                connection.savepoint_commit(self.savepoint)
            except BaseException:
                connection.needs_rollback = True
                raise


def fresh_context(db: Database) -> Context:
    """No context variable is set in it, but the connection is the same."""
    context = Context()
    with suppress(RuntimeError):
        # Under a running event loop (a notebook), Django keeps connections in the context.
        asyncio.get_running_loop()
        context.run(connections.__setitem__, db.alias, db.connection)
    return context


def run_logged(callback: Callable[[], object]) -> None:
    """Run what follows a commit. It cannot undo the commit, so its failure is only logged."""
    try:
        callback()
    except KeyboardInterrupt:
        raise
    except BaseException:
        logger.exception("A callback raised after its transaction had committed.")


@contextmanager
def watching_writes(on_write: Callable[[], None]) -> Iterator[None]:
    """Call `on_write` before any statement that writes, to whichever database."""
    with ExitStack() as stack:
        for connection in connections.all():
            stack.enter_context(_watching(connection, on_write))
        yield


@contextmanager
def _watching(connection: Any, on_write: Callable[[], None]) -> Iterator[None]:
    make_cursor = connection.cursor

    def watched(run: Callable[..., Any], sql: Any, *args: Any, **kwargs: Any) -> Any:
        if _WRITE.search(_NOISE.sub(" ", str(sql))):
            on_write()
        return run(sql, *args, **kwargs)

    def cursor() -> Any:
        # COPY does not pass through execute wrappers.
        made = make_cursor()
        if hasattr(made.cursor, "copy"):
            made.copy = partial(watched, made.copy)
        return made

    restore = _replace(connection, "cursor", cursor)
    try:
        with connection.execute_wrapper(watched):
            yield
    finally:
        restore()


def _replace(connection: Any, method: str, replacement: Callable[[], Any]) -> Callable[[], None]:
    """Gives the function that undoes it. A debugging tool may have replaced the method already."""
    attributes = vars(connection)
    before = attributes.get(method)
    attributes[method] = replacement

    def restore() -> None:
        attributes.pop(method, None)
        if before:
            attributes[method] = before

    return restore
