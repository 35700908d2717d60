"""The worker: the processes and threads that `manage.py actors_worker` runs.

A worker runs actors' enqueued messages, sends deliveries on their channels, enqueues the
occurrences of schedules, and prunes old rows. The rules for that work are in `mailbox/`,
`deliveries/` and `schedules/`. This package decides when, and where, the work is done.

Processes

    supervisor              the command's own process. It starts, replaces and stops the worker
    |                       processes (`supervisor.py`, `supervised.py`)
    +- worker process       claims work, runs turns, and stores outcomes (`process.py`)
       +- child             runs one task or send at a time (`process_executor.py`)
       +- child             reruns a *suspect*: a message that may have crashed a worker
                            (`isolated_reruns.py`)

Each line is made by one mechanism: `children.py` in the parent, and `child_main.py` in the child.
A worker process keeps its children in pools (`child_pool.py`). Through `call_command` there is only
the worker process, which then runs everything on threads.

Threads of a worker process

The main thread is the *watchdog*: it stops work when a thread has been stuck for too long. It never
queries a database, so no database can make it hang. `hard_timeout.py` ends the process if even the
watchdog cannot run. One further thread runs the process's event loop. For each database, the main
thread starts a `DatabaseWorker` (`database_worker.py`), which has the threads below. Each is named
"actors-" plus the name in the first column.

    messages      finds actors with pending messages, and queues them for turn threads (`turns.py`)
    turns-N       runs one batch of an actor's turns at a time; up to `--threads` (`turns.py`)
    suspects-N    waits for a child process that reruns a suspect (`isolated_reruns.py`)
    contended-N   queues for the wait lock of an actor that direct callers keep busy
                  (`contended_actors.py`)
    deliveries    claims deliveries, extends the claims, and acks the results (`sends.py`,
                  `in_flight.py`, `acks.py`)
    acks-1        acks the results while "deliveries" claims a backlog (`acks.py`)
    claims        extends the claims if "deliveries" is held up (`in_flight.py`)
    channel-C-N   calls the function of the channel C, or waits for a child process that does; up to
                  the channel's `concurrency` (`channel_pools.py`)
    schedules     enqueues each occurrence of a schedule when it is due (`schedules.py`)
    maintenance   writes the heartbeat, prunes old rows, expires idle actors, and repairs times
                  that a wrong clock stored (`maintenance.py`)
    listener      wakes "messages" or "deliveries" when PostgreSQL notifies it of new work, or
                  when it finds new rows on another database (`db/listener.py`, `db/probes.py`)

"messages", "deliveries", "schedules" and "maintenance" are polling loops (`loop.py`). The numbered
threads belong to pools (`pool.py`). All the threads of one database form a `ThreadGroup`
(`thread_group.py`) and stop together.
"""

from django_actors.worker.database_worker import WorkerOptions
from django_actors.worker.process import WorkerProcess

__all__ = ["WorkerOptions", "WorkerProcess"]
