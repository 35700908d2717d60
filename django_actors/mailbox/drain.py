"""Runs one actor's whole mailbox in the calling thread, for `testing.drain`.

Other code leaves two things to workers: an actor that a worker has marked as about to run, and a
message that is suspected of crashing a worker. A test has no worker, so both run here like any
other. `LockIf.FREE` ignores the mark, and `may_run` the suspicion.
"""

from collections.abc import Callable, Iterator
from functools import partial

from django_actors.db import Database
from django_actors.identifiers import Address
from django_actors.mailbox.batch import (
    BatchResult,
    LockedActor,
    Progress,
    RollbackRecovery,
    run_batch,
)
from django_actors.mailbox.saving import save_or_roll_back
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.instances import LockIf
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import Attempt


def drain_mailbox(db: Database, address: Address, limit: Callable[[], int]) -> Iterator[Attempt]:
    """Run the actor's messages, and yield each attempt once it has committed.

    `limit` returns the most turns that the next batch may hold.
    """
    recovery = RollbackRecovery(db.retrier())
    while True:
        batch = db.retrying(partial(_run_one_batch, recovery, address, limit()))
        yield from batch.attempts
        if batch.progress is not Progress.MORE:
            return


def _run_one_batch(recovery: RollbackRecovery, address: Address, limit: int) -> BatchResult:
    db = recovery.retrier.db
    while True:
        size = recovery.batch_size(address, limit)
        with (
            recovery.catching_rollback(),
            instances.lock(db, address, recovery.retrier.remaining, LockIf.FREE) as instance,
        ):
            actor = LockedActor(address, instance, recovery)
            messages = pending.first_messages(db, address, size + 1)
            batch = run_batch(actor, messages, size, may_run=lambda message: True)
            if batch.blocked_by:
                # That message waits for a retry. Hide those behind it from the next search for
                # work.
                MessageStore(db).park(batch.blocked_by)
            # Locking inserts an empty row for an actor that has none, which a rollback removes.
            # With neither that nor anything to save, the block just commits what `park` has
            # written.
            if batch.attempts or instance.created:
                save_or_roll_back(actor)
            return batch
