from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from django_actors.db import Database
from django_actors.identifiers import Address
from django_actors.mailbox.batch import Progress, Runner
from django_actors.mailbox.pace import BATCH_TURNS
from django_actors.mailbox.store import instances
from django_actors.mailbox.store.instances import Only
from django_actors.mailbox.store.rows import Attempt, InstanceRow, MessageRow


class _Runner(Runner):
    """Stands in for a worker, but marks nothing, and runs what is marked or suspected."""

    def _holding(self) -> AbstractContextManager[InstanceRow]:
        return instances.holding(self.db, self.address, self.retrier.remaining, Only.FREE)

    def _may_run(self, message: MessageRow) -> bool:
        return True

    def _on_blocked(self, head: MessageRow) -> None:
        self.mailboxes.park(head)

    def _save(self) -> None:
        # With no attempt there may still be parked mail to commit.
        if self._attempts or self._instance.created:
            super()._save()


def drain_mailbox(db: Database, address: Address, limit: Callable[[], int]) -> Iterator[Attempt]:
    """Run an actor's messages, and yield each attempt. `limit` gives the next batch's size."""
    runner = _Runner(db.retrier(), address)
    while True:
        runner.limit = min(BATCH_TURNS, limit())
        batch = db.retrying(runner.run_mailbox)
        yield from batch.attempts
        if batch.progress is not Progress.MORE:
            return
