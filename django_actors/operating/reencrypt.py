"""Encrypt every stored secret with the first key in `ENCRYPTION_KEYS`, so that old keys can go.

`manage.py actors_migrate --reencrypt` calls `reencrypt_all`, which makes two passes over each of
the instance, message and delivery tables. The first pass encrypts secrets that are stored in the
clear (`clear_secrets.py`). The second re-encrypts secrets that another key encrypted.

This is safe beside live traffic. Code that copies a secret from one row to another re-encrypts it
on the way (`sealed.for_copying`). So once every process writes with the first key, no secret with
an old key can appear in a row that a pass has already visited.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from django_actors.codec import sealed
from django_actors.db import Busy, Database
from django_actors.db.statements import Rows
from django_actors.db.sweeps import lock_free_raw, queryset_pages, read_raw, rows_containing
from django_actors.deliveries.store.maintenance import rewrite_delivery
from django_actors.exceptions import ActorBusy
from django_actors.identifiers import Address
from django_actors.mailbox.lifecycle import run_with_actor_locked
from django_actors.mailbox.store.maintenance import rewrite_instance, rewrite_message
from django_actors.models import Delivery, Instance, Message
from django_actors.operating import clear_secrets

ModelWithSecrets = type[Instance | Message | Delivery]

#: The JSON columns that can hold a secret.
SECRET_COLUMNS: dict[ModelWithSecrets, tuple[str, ...]] = {
    Instance: ("state", "remembered_keys"),
    Message: ("arguments", "result", "reply_arguments"),
    Delivery: ("payload", "result", "reply_arguments"),
}
#: How many rows `Findings.problems` describes at most.
MAX_PROBLEMS = 20
#: How many rows the first pass takes at once. Each may be large, and is decoded while it is locked.
_DECODED_AT_ONCE = 20


@dataclass(slots=True)
class Findings:
    """What one run of `reencrypt_all` found. Each counter holds a number of rows for each model."""

    #: Rows with a secret that was in the clear, or that another key than the first had encrypted.
    outdated: Counter[ModelWithSecrets] = field(default_factory=Counter)
    #: Outdated rows that are no longer outdated. A dry run leaves this empty.
    reencrypted: Counter[ModelWithSecrets] = field(default_factory=Counter)
    #: Outdated rows that other work kept locked.
    locked: Counter[ModelWithSecrets] = field(default_factory=Counter)
    #: Rows with a secret that none of the keys can decrypt.
    undecryptable: Counter[ModelWithSecrets] = field(default_factory=Counter)
    #: A sentence for each of the first rows that were locked or undecryptable.
    problems: list[str] = field(default_factory=list)


class _Rewritten(NamedTuple):
    #: The new text of each column that has to change.
    changes: dict[str, str]
    has_undecryptable_secret: bool = False


def reencrypt_all(db: Database, *, dry_run: bool) -> Findings:
    """Visit the rows that are stored now, and rewrite the outdated ones unless `dry_run` is set."""
    findings = Findings()
    for model, columns in SECRET_COLUMNS.items():
        encrypt = partial(_encrypt_clear_secrets, model)
        first_pass = _Pass(db, model, clear_secrets.COLUMNS[model], encrypt, findings)
        first_pass.run(_rows_with_secret_hints(db, model), dry_run=dry_run)

        second_pass = _Pass(db, model, columns, _encrypt_with_first_key, findings)
        second_pass.run(rows_containing(db, model, columns, sealed.STORED), dry_run=dry_run)

        if not dry_run:
            findings.reencrypted[model] = findings.outdated[model] - findings.locked[model]
    return findings


def _rows_with_secret_hints(db: Database, model: ModelWithSecrets) -> Iterator[Rows]:
    """Yield batches of the rows whose type hints contain a secret, up to the newest row."""
    rows = model.objects.on(db)
    newest_id = db.retrying(rows.order_by("pk").values_list("pk", flat=True).last) or 0
    candidates = rows.filter(clear_secrets.candidates(model), pk__lte=newest_id)
    for page in queryset_pages(db, candidates, ["pk"], _DECODED_AT_ONCE):
        yield read_raw(db, model, [row.pk for row in page], clear_secrets.COLUMNS[model])


def _encrypt_clear_secrets(model: ModelWithSecrets, row: Mapping[str, Any]) -> _Rewritten:
    return _Rewritten(clear_secrets.encrypted_columns(model, row))


def _encrypt_with_first_key(row: Mapping[str, Any]) -> _Rewritten:
    changes, undecryptable = {}, 0
    for column, text in row.items():
        new_text, failures = sealed.renew(text or "")
        undecryptable += failures
        if text and new_text != text:
            changes[column] = new_text
    return _Rewritten(changes, has_undecryptable_secret=undecryptable > 0)


@dataclass(frozen=True, slots=True)
class _Pass:
    """One pass over one table, which adds what it finds to `findings`."""

    db: Database
    model: ModelWithSecrets
    #: The columns that `rewrite` needs.
    columns: Sequence[str]
    #: Takes a row's stored values by column name, and works out the new texts.
    rewrite: Callable[[Mapping[str, Any]], _Rewritten]
    findings: Findings

    def run(self, batches: Iterable[Rows], *, dry_run: bool) -> None:
        """Rewrite the outdated rows. Each row in `batches` is an id, followed by `columns`."""
        db = self.db
        for rows in batches:
            outdated = self._outdated_ids(rows)
            self.findings.outdated[self.model] += len(outdated)
            if outdated and not dry_run:
                skipped = db.retrier().commit(partial(self._rewrite_free_rows, outdated))
                for id_ in skipped:
                    self._wait_and_rewrite(id_)
                db.yield_write_lock()

    def _rewritten(self, values: Sequence[Any]) -> _Rewritten:
        return self.rewrite(dict(zip(self.columns, values, strict=True)))

    def _outdated_ids(self, rows: Rows) -> list[int]:
        """Return the ids of the rows that need rewriting, and record the undecryptable rows."""
        ids = []
        for id_, *values in rows:
            rewritten = self._rewritten(values)
            if rewritten.has_undecryptable_secret:
                self._record(self.findings.undecryptable, id_, "has a secret that no key opens")
            if rewritten.changes:
                ids.append(id_)
        return ids

    def _rewrite_free_rows(self, ids: list[int]) -> list[int]:
        """Lock and rewrite the rows. Return the ids of those that are locked elsewhere or deleted.

        This waits for no lock, because the rows that it has locked already would stay blocked.
        """
        skipped = set(ids)
        # The rows are read again under the lock, so that no write since the first read is undone.
        for id_, *values in lock_free_raw(self.db, self.model, ids, self.columns):
            skipped.remove(id_)
            if changes := self._rewritten(values).changes:
                self._save(id_, changes)
        return sorted(skipped)

    def _save(self, id_: int, changes: dict[str, str]) -> None:
        if self.model is Instance:
            rewrite_instance(self.db, id_, changes)
        elif self.model is Message:
            rewrite_message(self.db, id_, changes)
        else:
            rewrite_delivery(self.db, id_, changes)

    def _wait_and_rewrite(self, id_: int) -> None:
        """Rewrite one row as soon as it is free, or record that it stayed locked."""
        db, row = self.db, self.model.objects.on(self.db).filter(pk=id_)

        def rewrite() -> None:
            if self._rewrite_free_rows([id_]):
                if row.exists():
                    raise Busy
                # If an actor was destroyed, locking it has created a new, empty row.
                db.roll_back()

        try:
            if self.model is not Instance:
                db.retrier().commit(rewrite)
                return
            actor = Instance.objects.on(db).filter(pk=id_).values_list("actor_type", "actor_id")
            if address := db.retrying(actor.first):
                # `run_with_actor_locked` queues with the actor's callers. Polling might never find
                # a busy actor's row free.
                run_with_actor_locked(db.retrier(), Address(*address), lambda instance: rewrite())
        except ActorBusy:
            self._record(self.findings.locked, id_, "stayed locked by other work")

    def _record(self, counter: Counter[ModelWithSecrets], id_: int, problem: str) -> None:
        """Count a row that has a problem, and describe it if it is one of the first."""
        counter[self.model] += 1
        if len(self.findings.problems) < MAX_PROBLEMS:
            rows = self.model.objects.on(self.db).filter(pk=id_).defer(*SECRET_COLUMNS[self.model])
            row = self.db.retrying(rows.first)
            name = f"{row} ({row.request_id})" if isinstance(row, Message) else row or id_
            self.findings.problems.append(f"The {self.model._meta.model_name} {name} {problem}.")
