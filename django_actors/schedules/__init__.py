"""Schedules: an operation or a task that is enqueued at set times, as by cron.

How a schedule runs:

1. A project calls `django_actors.schedule(...)` in an `actors.py`. `declaration.py` checks the
   call and adds it to the process's registry. The code is the only definition of a schedule.
2. Each worker has a loop (`worker/schedules.py`) that calls `Scheduler.refresh` in `scheduler.py`.
   That creates a `Schedule` row for each declared schedule, to record its last and next run.
3. When a schedule is due, `Scheduler.enqueue` locks its row. In one transaction it enqueues the
   operation or task, and advances the row. Other workers skip the locked row, and afterwards find
   that the schedule is not due. So each occurrence is enqueued once, with no coordinator.
   Schedules that are due together share that transaction, unless one of them fails.
4. From there on the work is an ordinary message or task, with the usual retries.

Occurrences that were missed while no worker ran are enqueued as one. A schedule that is removed
from the code stops with the last worker that declares it, and its row is deleted after 30 days.
If it is declared again, the occurrences in between are not made up for (`removal.py`).
"""
