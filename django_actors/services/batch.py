"""The turns of one actor that commit together."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from django_actors.db import Busy, Database, statements
from django_actors.db.database import Statement
from django_actors.db.rows import INSTANCE, MESSAGE, NO_MARK, InstanceRow
from django_actors.identifiers import Address
from django_actors.records import MessageStatus
from django_actors.registry import actor_types
from django_actors.services import keys, reminders
from django_actors.services.endings import Ending, announce, report
from django_actors.services.state import State
from django_actors.timing import clock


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
        """Nothing may be written after this: it can take the commit with it."""
        now = clock.now()
        changes = {"updated_at": now, **self._changes(keep_mark)}
        update_instance = self.db.updating(INSTANCE, [self.instance.id], changes)
        if self.endings and self.endings[0].message.id is None:
            self._insert(self.endings[0], now, update_instance)
        else:
            self.db.together(update_instance, *self._updates(now), *self.db.closing())
        announce(self.db, self.endings)

    def _insert(self, ending: Ending, now: datetime, update_instance: Statement) -> None:
        """A call that ran at once is stored only now, with its outcome."""
        columns = {**ending.message.columns(now), **ending.columns(now)}
        db = self.db
        if ending.message.idempotency_key is None:
            db.together(update_instance, db.inserting(MESSAGE, columns), *db.closing())
        elif not db.insert(MESSAGE, columns, unique=True, after=[update_instance]):
            raise Busy("The same key was enqueued while its call ran.")

    def _updates(self, now: datetime) -> Iterator[Statement]:
        results: dict[int, str | None] = {}
        for ending in self.endings:
            message, id_ = ending.message, ending.message.id or 0
            if message.reminder is not None and ending.finished:
                reminders.repeat(self.db, message, now)
            if ending.status is MessageStatus.COMPLETED:
                results[id_] = ending.result
            else:
                yield self.db.updating(MESSAGE, [id_], ending.columns(now))
        if results:
            yield statements.completing(self.db, results, now)

    def _changes(self, keep_mark: bool) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if self.state.changed:
            changes.update(state=self.state.text, state_version=self.state.version)
        if self.instance.started_by and not keep_mark:
            changes.update(NO_MARK)
        if keyed := [e.message for e in self.endings if e.message.idempotency_key and e.finished]:
            changes.update(remembered_keys=keys.remember(self.instance.remembered_keys, keyed))
        return changes
