"""The turns of one actor that commit together."""

from __future__ import annotations

from typing import Any

from django_actors import clock
from django_actors.db import Busy, Database, statements
from django_actors.db.rows import INSTANCE, MESSAGE, InstanceRow
from django_actors.identifiers import Address
from django_actors.records import MessageStatus
from django_actors.registry import actor_types
from django_actors.services import keys, reminders
from django_actors.services.endings import Ending, announce, report
from django_actors.services.state import State


class Batch:
    """Collects endings while the instance is locked, and then writes them all."""

    def __init__(self, db: Database, address: Address, instance: InstanceRow) -> None:
        self.db = db
        self.instance = instance
        self.state = State(actor_types[address.actor_type], instance.state, instance.state_version)
        self.endings: list[Ending] = []

    def add(self, ending: Ending) -> Ending:
        # At once, so that it keeps its place among what the following turns send.
        report(self.db, ending)
        self.endings.append(ending)
        return ending

    def save(self, *, keep_mark: bool = False) -> None:
        now = clock.now()
        results: dict[int, str | None] = {}
        for ending in self.endings:
            message = ending.message
            if message.id is None:
                columns = {**message.columns(now), **ending.columns(now)}
                if not self.db.insert(MESSAGE, columns, unique=message.idempotency_key is not None):
                    raise Busy("The same key was enqueued while its call ran.")
                continue
            if message.reminder is not None and ending.finished:
                reminders.repeat(self.db, message, now)
            if ending.status is MessageStatus.COMPLETED:
                results[message.id] = ending.result
            else:
                self.db.update(MESSAGE, [message.id], ending.columns(now))
        if results:
            statements.complete_messages(self.db, results, now)
        self.db.update(
            INSTANCE, [self.instance.id], {"updated_at": now, **self._changes(keep_mark)}
        )
        announce(self.db, self.endings)

    def _changes(self, keep_mark: bool) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if self.state.changed:
            changes.update(state=self.state.text, state_version=self.state.version)
        if self.instance.started_by and not keep_mark:
            changes.update(started_by=None, started_at=None)
        if keyed := [e.message for e in self.endings if e.message.idempotency_key and e.finished]:
            changes.update(remembered_keys=keys.remember(self.instance.remembered_keys, keyed))
        return changes
