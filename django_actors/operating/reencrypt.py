"""Bring every stored secret under the first key, beside live traffic.

Whatever copies a secret from one row to another renews it on the way (`sealed.copied`). So once
every process writes with the first key, none under another can appear behind a sweep.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django_actors.codec import sealed
from django_actors.db import Busy, Database, texts
from django_actors.db.statements import Rows, id_list
from django_actors.db.tables import INSTANCE
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.exceptions import ActorBusy
from django_actors.identifiers import Address
from django_actors.mailbox.lifecycle import with_actor
from django_actors.mailbox.store.messages import MessageStore
from django_actors.models import Delivery, Instance, Message
from django_actors.operating import clear_secrets

Table = type[Instance | Message | Delivery]

COLUMNS: dict[Table, tuple[str, ...]] = {
    Instance: ("state", "remembered_keys"),
    Message: ("arguments", "result", "reply_arguments"),
    Delivery: ("payload", "result", "reply_arguments"),
}
MOST_NAMED = 20
#: Few, since each row may be large, and is decoded while it is locked.
_DECODED_AT_ONCE = 20


@dataclass(slots=True)
class Findings:
    """Rows, for each table."""

    outdated: Counter[Table] = field(default_factory=Counter)
    renewed: Counter[Table] = field(default_factory=Counter)
    locked: Counter[Table] = field(default_factory=Counter)
    unopened: Counter[Table] = field(default_factory=Counter)
    #: The first of the rows that were locked or could not be opened, in words.
    named: list[str] = field(default_factory=list)


def sweep(db: Database, *, dry_run: bool) -> Findings:
    """Go once through all that is stored by now."""
    findings = Findings()
    for model in COLUMNS:
        _ClearSweep(db, model, findings).run(dry_run)
        _Sweep(db, model, findings).run(dry_run)
    return findings


class _Sweep:
    def __init__(self, db: Database, model: Table, findings: Findings) -> None:
        self.db, self.model, self.findings = db, model, findings
        self.table, self.columns = model._meta.db_table, COLUMNS[model]

    def run(self, dry_run: bool) -> None:
        db = self.db
        for rows in self._batches():
            ids = list(self._outdated(rows))
            self.findings.outdated[self.model] += len(ids)
            if ids and not dry_run:
                for id_ in db.retrier().commit(partial(self._renew_free, ids)):
                    self._wait_and_renew(id_)
                db.yield_write_lock()
        if not dry_run:
            left = self.findings.locked[self.model]
            self.findings.renewed[self.model] = self.findings.outdated[self.model] - left

    def _batches(self) -> Iterator[Rows]:
        return texts.containing(self.db, self.table, self.columns, sealed.STORED)

    def _outdated(self, rows: Sequence[tuple[Any, ...]]) -> Iterator[int]:
        for id_, *stored in rows:
            changes, unopened = self._renewed(stored)
            if unopened:
                self._note(self.findings.unopened, id_, "has a secret that no key opens")
            if changes:
                yield id_

    def _renewed(self, stored: Sequence[str | None]) -> tuple[dict[str, str], int]:
        changes, unopened = {}, 0
        for name, text in zip(self.columns, stored, strict=True):
            renewed, count = sealed.renew(text or "")
            unopened += count
            if text and renewed != text:
                changes[name] = renewed
        return changes, unopened

    def _renew_free(self, ids: list[int]) -> list[int]:
        """Gives those that are locked or gone. It waits for none, since it holds others."""
        names = ", ".join(["id", *self.columns])
        # Read again under the lock, so that nothing is undone that was written since.
        rows = self.db.lock(self.table, ids, names, ("1 = 1", ()), wait=False)
        for id_, *stored in rows:
            if changes := self._renewed(stored)[0]:
                self._write(id_, changes)
        return sorted(set(ids) - {row[0] for row in rows})

    def _write(self, id_: int, changes: dict[str, str]) -> None:
        if self.model is Instance:
            self.db.update(INSTANCE, [id_], changes)
        else:
            (MessageStore if self.model is Message else DeliveryStore)(self.db).reencrypt(
                id_, changes
            )

    def _wait_and_renew(self, id_: int) -> None:
        db, row = self.db, self.model.objects.on(self.db).filter(pk=id_)
        addresses = Instance.objects.on(db).filter(pk=id_).values_list("actor_type", "actor_id")

        def renew(held: object = None) -> None:
            if self._renew_free([id_]):
                if row.exists():
                    raise Busy
                db.roll_back()

        try:
            if self.model is not Instance:
                db.retrier().commit(renew)
            elif address := db.retrying(addresses.first):
                # In line, or a busy actor would never be found free.
                with_actor(db.retrier(), Address(*address), renew)
        except ActorBusy:
            self._note(self.findings.locked, id_, "stayed locked by other work")

    def _note(self, counts: Counter[Table], id_: int, problem: str) -> None:
        counts[self.model] += 1
        if len(self.findings.named) < MOST_NAMED:
            rows = self.model.objects.on(self.db).filter(pk=id_).defer(*COLUMNS[self.model])
            row = self.db.retrying(rows.first)
            name = f"{row} ({row.request_id})" if isinstance(row, Message) else row or id_
            self.findings.named.append(f"The {self.model._meta.model_name} {name} {problem}.")


class _ClearSweep(_Sweep):
    """Encrypts what is stored in the clear although its hint is a secret."""

    def __init__(self, db: Database, model: Table, findings: Findings) -> None:
        super().__init__(db, model, findings)
        self.columns = clear_secrets.COLUMNS[model]

    def _batches(self) -> Iterator[Rows]:
        db, after = self.db, 0
        pks = self.model.objects.on(db).order_by("pk").values_list("pk", flat=True)
        pks = pks.filter(clear_secrets.candidates(self.model), pk__lte=db.retrying(pks.last) or 0)
        read = f"SELECT id, {', '.join(self.columns)} FROM {self.table} WHERE id IN"
        while ids := db.retrying(partial(list[int], pks.filter(pk__gt=after)[:_DECODED_AT_ONCE])):
            after = ids[-1]
            yield db.retrying(partial(db.rows, f"{read} ({id_list(ids)})"))

    def _renewed(self, stored: Sequence[str | None]) -> tuple[dict[str, str], int]:
        return clear_secrets.encrypted(self.model, dict(zip(self.columns, stored, strict=True))), 0
