"""What a project's code finds around it: context variables, and its connections' schemas."""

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


class _PerThread(threading.local):
    def __init__(self) -> None:
        # Django keeps cache clients in the context, so each new one would connect again.
        self.blank = Context()
        for alias in caches:
            with suppress(Exception):
                self.blank.run(caches.__getitem__, alias)


_thread = cache(_PerThread)


class ExecutionContext(NamedTuple):
    context: Context
    schemas: Schemas

    @classmethod
    def clean(cls) -> "ExecutionContext":
        context = _thread().blank.copy()
        if asyncio._get_running_loop():
            # In a notebook, say. Django then keeps connections in the context.
            for connection in connections.all():
                context.run(connections.__setitem__, connection.alias, connection)
        return cls(context, {})

    @classmethod
    def present(cls) -> "ExecutionContext":
        return cls(copy_context(), current_schemas() if aliases_with_schemas() else {})

    def on(self, alias: str) -> "ExecutionContext":
        """The same, for code that belongs to work on that database."""
        context = self.context.copy()
        context.run(current_route.set, Route(alias))
        return ExecutionContext(context, self.schemas)

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """The thread is as it was afterwards, whatever the work has set."""
        if not aliases_with_schemas():
            return self.context.run(work, *arguments)
        before = current_schemas()
        try:
            switch_schemas(self.schemas)
            return self.context.run(work, *arguments)
        finally:
            switch_schemas(before)

    def for_commit(self) -> "ExecutionContext":
        """Deferred triggers run at the commit, and must find the tables that their turn did."""
        return ExecutionContext(
            copy_context(), {a: (t, True) for a, (t, _) in self.schemas.items()}
        )


class AfterCommit:
    """An `on_commit` callback. It cannot undo the commit, so its failure is only logged."""

    def __init__(
        self, around: ExecutionContext, work: Callable[..., object], *arguments: Any
    ) -> None:
        self.around, self.work, self.arguments = around, work, arguments

    def __call__(self) -> None:
        try:
            self.around.run(self.work, *self.arguments)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or is_from_signal(error):
                raise
            masked = self.around.context.run(redaction.current).masked_error(error)
            logger.error("A callback raised after its transaction had committed.", exc_info=masked)


def tell_receivers(values: Values, send: Callable[[], object]) -> None:
    """They have what the work carried, unless it cannot be restored. They hear of it anyway."""
    with ExitStack() as stack:
        with suppress(Exception):
            stack.enter_context(restoring(values))
        send()
