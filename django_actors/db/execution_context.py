"""Runs a project's code with chosen context variables and tenant schemas.

An execution context is the ambient state that code can see: Python's context variables, and the
django-tenants schema of each connection. One thread runs turns, sends and callbacks for many
senders. So each of them runs in an execution context of its own, and what one sets, such as a
tenant or a language, does not reach the next.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from functools import cache
from typing import Any, NamedTuple, TypeVar

from django.core.cache import caches
from django.db import connections

from django_actors.carried import Values, restoring
from django_actors.codec import redaction
from django_actors.interrupts import is_from_signal
from django_actors.logs import logger
from django_actors.routing import Route, current_route
from django_actors.tenant_schemas import (
    Schemas,
    aliases_with_schemas,
    current_schemas,
    switch_schemas,
)

T = TypeVar("T")


class _ThreadState(threading.local):
    """Holds each thread's template for `ExecutionContext.empty`."""

    def __init__(self) -> None:
        # Django keeps its cache clients in context variables. They are created here once, or else
        # each copy of the context would connect to the caches again.
        self.empty_context = Context()
        for alias in caches:
            with suppress(Exception):
                self.empty_context.run(caches.__getitem__, alias)


#: Returns the one `_ThreadState`. It is created on first use, when the settings can be read.
_thread_state = cache(_ThreadState)


class ExecutionContext(NamedTuple):
    """Context variables and tenant schemas, in which `run` calls a function."""

    context: Context
    schemas: Schemas

    @classmethod
    def empty(cls) -> "ExecutionContext":
        """Return a context with none of the project's variables set, on the public schema."""
        context = _thread_state().empty_context.copy()
        if asyncio._get_running_loop():
            # When an event loop is running, as in a notebook, Django keeps its connections in
            # context variables. The new context must use the same connections.
            for connection in connections.all():
                context.run(connections.__setitem__, connection.alias, connection)
        return cls(context, {})

    @classmethod
    def current(cls) -> "ExecutionContext":
        """Return a copy of the calling code's context."""
        return cls(copy_context(), current_schemas() if aliases_with_schemas() else {})

    def on_database(self, alias: str) -> "ExecutionContext":
        """Return a copy in which the library's calls are routed to the database with this alias."""
        context = self.context.copy()
        context.run(current_route.set, Route(alias))
        return ExecutionContext(context, self.schemas)

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call `work` in this context. Afterwards the thread has its earlier schemas again."""
        if not aliases_with_schemas():
            return self.context.run(work, *arguments)
        before = current_schemas()
        try:
            switch_schemas(self.schemas)
            return self.context.run(work, *arguments)
        finally:
            switch_schemas(before)

    def for_commit(self) -> "ExecutionContext":
        """Return the context in which to commit a turn that ran in this context.

        Deferred triggers run at the commit, and must find the tables of the turn's tenant. The
        public schema is included, because it holds the library's tables.
        """
        with_public = {alias: (tenant, True) for alias, (tenant, _) in self.schemas.items()}
        return ExecutionContext(copy_context(), with_public)


class AfterCommit:
    """An `on_commit` callback that runs `work` in an execution context, and logs its errors.

    The commit cannot be undone, so an exception would only mislead the code that committed.
    Interrupts and exceptions from signal handlers are still raised.
    """

    def __init__(
        self, execution_context: ExecutionContext, work: Callable[..., object], *arguments: Any
    ) -> None:
        self.execution_context, self.work, self.arguments = execution_context, work, arguments

    def __call__(self) -> None:
        try:
            self.execution_context.run(self.work, *self.arguments)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or is_from_signal(error):
                raise
            masked = self.execution_context.context.run(redaction.current).masked_error(error)
            logger.error("A callback raised after its transaction had committed.", exc_info=masked)


def send_with_carried_values(values: Values, send: Callable[[], object]) -> None:
    """Call `send`, which sends a Django signal, with the carried values restored.

    Carried values are what a message or a delivery took along from its sender, such as the tenant.
    If they cannot be restored, the signal is sent without them.
    """
    with ExitStack() as stack:
        with suppress(Exception):
            stack.enter_context(restoring(values))
        send()
