"""The worker: the process that `manage.py actors_worker` runs.

A worker runs actors' enqueued messages, sends deliveries on their channels, enqueues the
occurrences of schedules, and prunes old rows. The rules for that work are in `mailbox/`,
`deliveries/` and `schedules/`. This package decides when, and on which thread, the work is done.

The main thread (`process.py`) handles signals and is the *watchdog*: it stops work when a thread
has been stuck for too long. The main thread never queries a database, so no database can make it
hang. For each database it starts a `DatabaseWorker` (`database_worker.py`), which has the threads
below. Each is named "actors-" plus the name in the first column.

    messages      finds actors with pending messages, and queues them for turn threads (`turns.py`)
    turns-N       runs one batch of an actor's turns at a time; up to `--threads` (`turns.py`)
    suspects-N    has a child process rerun a *suspect*: a message that may have crashed a worker
                  (`isolated_reruns.py`, `forks.py`)
    contended-N   queues for the wait lock of an actor that direct callers keep busy
                  (`contended_actors.py`)
    deliveries    claims deliveries, extends the claims, and acks the results (`sends.py`,
                  `in_flight.py`)
    channel-C-N   calls the function of the channel C; up to its `concurrency` (`in_flight.py`)
    event-loop    runs the sends of all async channels (`event_loop.py`)
    schedules     enqueues each occurrence of a schedule when it is due (`schedules.py`)
    maintenance   writes the heartbeat, prunes old rows, expires idle actors, and repairs times
                  that a wrong clock stored (`maintenance.py`)
    listener      wakes "messages" or "deliveries" when PostgreSQL notifies it of new work
                  (`db/listener.py`)

"messages", "deliveries", "schedules" and "maintenance" are polling loops (`loop.py`). The numbered
threads belong to pools (`pool.py`). All the threads of one database form a `ThreadGroup`
(`thread_group.py`) and stop together. `hard_timeout.py` ends the process if even the watchdog
cannot run.
"""

from django_actors.worker.database_worker import WorkerOptions
from django_actors.worker.process import WorkerProcess

__all__ = ["WorkerOptions", "WorkerProcess"]
