"""Free the claims of a worker process that is known to have ended.

A claim reserves a delivery (a row of the outbox) for one worker, and normally has to expire before
another worker may take the row over. But a supervisor sees its worker process end, and knows that
the sends have ended with the process. So the supervisor frees those claims at once.

A *lost claim* is one whose worker died. A delivery that has one is a *suspect*, since its send may
be what crashed the worker. A worker reruns a suspect in a child process, if it has one to spare.
"""

from django_actors.db import Database
from django_actors.db.tables import DELIVERY
from django_actors.deliveries.store.transitions import DeliveryStore
from django_actors.models import Worker
from django_actors.registry.channels import ChannelOptions, options_of_channel

#: With this many lost claims in a row, a suspect waits for a child process if none is free.
_ISOLATE_AFTER = 2


def needs_child_process(options: ChannelOptions, lost_claims: int) -> bool:
    """Return True if a worker that has child processes never runs this send in its own process."""
    return options.executor == "process" or lost_claims >= _ISOLATE_AFTER


def record_stop(db: Database, worker_name: str) -> None:
    """Mark the row of a worker process that was killed after it had been told to stop.

    The mark tells other workers that the turns which the process left unfinished did not crash it.
    A process normally marks its own row, but cannot while it hangs or, on SQLite, runs a turn.
    """
    rows = Worker.objects.on(db).filter(name__startswith=worker_name, stopping_at=None)
    db.retrying(lambda: rows.update(stopping_at=db.now()))


def free_claims(db: Database, worker_name: str, *, was_stopping: bool) -> None:
    """Let other workers take the deliveries of a worker process that has ended.

    A send that ran in the process itself may have crashed it, so its claim expires and is then
    counted as lost. A send in a child process cannot have, and goes back with no count. So does
    every send of a process that had been told to stop.
    """
    store = DeliveryStore(db)

    def free() -> None:
        blameless, suspects = list[int](), list[int]()
        for id_, channel, lost_claims in store.lock_claims_of(worker_name):
            ran_in_child = needs_child_process(options_of_channel(channel), lost_claims)
            (blameless if was_stopping or ran_in_child else suspects).append(id_)
        store.hand_back(blameless)
        store.expire_claims(suspects, db.now())
        db.notify(DELIVERY)

    db.retrier().commit(free)
