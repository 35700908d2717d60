"""The names that the command line and the report share. Nothing here needs Django."""

DATABASES = {"postgres": "PostgreSQL", "mariadb": "MariaDB", "sqlite": "SQLite"}
KEYED = ["keyed-call", "keyed-order", "keyed-enqueue"]
#: The keyed call and enqueue, across a network. They need a database server.
DISTANT = ["distant-call", "distant-enqueue"]
#: The same two, behind PgBouncer. They need PostgreSQL.
POOLED = ["pooled-call", "pooled-enqueue"]
#: The same two, on a connection that has an execute wrapper.
WRAPPED = ["wrapped-call", "wrapped-enqueue"]
#: The rows in which a worker does the work.
WORKED = ["many", "spread", "spread-orm", "one", "chain", "steps", "deliveries", "latency"]
ROWS = [*KEYED, *DISTANT, *POOLED, *WRAPPED, "call", "enqueue", *WORKED]

#: name: its function under `benchmarks.parts`.
EXTRAS = {
    "growth": "growth.growth",
    "flood": "fairness.flood",
    "behind": "fairness.call_behind_worker",
    "bothered": "fairness.bothered",
    "workers": "workers.several",
    "memory": "workers.memory",
    "idle": "workers.idle",
    "carrying": "carrying.carrying",
    "live": "live.live",
}

#: The same, for the parts that need a database server.
STRESS = {
    "hot": "waiting.hot_actor",
    "drain": "waiting.drain_beside_callers",
    "overtake": "waiting.overtake",
    "reminder": "waiting.reminder",
    "kill": "faults.killed_worker",
    "restart": "faults.restarted_database",
    "poison": "faults.poison",
}

#: It needs a database server too.
HASHES = {"hashes": "hashes.hashes"}

#: The same, for the parts that run three workers on a server and one on SQLite.
BACKGROUND = {
    "stuck": "outbox.stuck_key",
    "rates": "outbox.rates",
    "passing": "outbox.passing",
    "async": "outbox.async_memory",
    "bulk": "bulk.rate",
    "bulk-memory": "bulk.memory",
    "tasks": "tasks.throughput",
}

#: The same, for the parts on tasks in child processes. They need a database server.
ISOLATION = {
    "bad-tasks": "isolation.bad_tasks",
    "busy-tasks": "isolation.busy_tasks",
    "cpu-tasks": "tasks.computing",
    "no-op-tasks": "tasks.no_op",
    "first-task": "supervisor.first_task",
    "deploys": "isolation.deploys",
    "footprint": "supervisor.footprint",
    "processes": "supervisor.two_processes",
}

#: The same, for the parts on speed under pressure. Unless named, they run only on a server.
PRESSURE = {
    # One line for each part.
    "many-types": "finding_work.many_types",
    "message-snapshot": "finding_work.held_snapshot",
    "first-send": "finding_work.first_send",
    "fleet": "finding_work.fleet",
    "large-state": "pressure_mailboxes.large_state",
    "due-messages": "pressure_mailboxes.due_at_once",
    "due-deliveries": "pressure_deliveries.due_flood",
    "old-statistics": "pressure_deliveries.old_statistics",
    "held-snapshot": "pressure_deliveries.held_snapshot",
}

#: The same, for the parts that time an interface against hand-written code.
INTERFACES = {
    "views": "interfaces.views",
    "twins": "interfaces.twins",
    "lookups": "interfaces.lookups",
    "waits": "interfaces.waits",
    "reminders": "timed_work.reminders",
    "cron": "timed_work.cron",
    "mail": "sending.mail",
    "webhooks": "sending.webhooks",
}
PARTS = EXTRAS | STRESS | HASHES | BACKGROUND | ISOLATION | PRESSURE | INTERFACES

#: part: the contenders that it compares us with, on any database.
PEERS = {"tasks": ["tasks-db"], "cpu-tasks": ["celery"], "no-op-tasks": ["celery", "tasks-db"]}

#: name: its class under `benchmarks.contenders`.
CONTENDERS = {
    "actors": "ours.Actors",
    "celery": "with_celery.CeleryOnRedis",
    "dbos": "with_dbos.Dbos",
    "procrastinate": "with_procrastinate.Procrastinate",
    "pgqueuer-1": "with_pgqueuer.PgQueuerSingly",
    "pgqueuer-10": "with_pgqueuer.PgQueuerInTens",
    "pgqueuer-100": "with_pgqueuer.PgQueuerInHundreds",
    "pgqueuer-1000": "with_pgqueuer.PgQueuerInThousands",
    "tasks-db": "with_tasks_db.TasksDb",
}

SETTINGS = {"INSTALLED_APPS": ["django_actors", "benchmarks.app"], "ROOT_URLCONF": None}


def app_settings(config):
    """Return the settings for a worker that loads this class of `benchmarks.app.apps`."""
    return SETTINGS | {"INSTALLED_APPS": ["django_actors", f"benchmarks.app.apps.{config}"]}


def task_settings(**queues):
    """Return the settings for our task backend, given each queue's options."""
    entry = {"QUEUES": list(queues), "OPTIONS": {"queues": queues}}
    return SETTINGS | {"TASKS": {"default": {"BACKEND": "django_actors.tasks.Backend", **entry}}}


CHANNELS_SETTINGS = app_settings("WithChannels")
INTERFACES_SETTINGS = app_settings("WithInterfaces")
OUR_TASKS_SETTINGS = task_settings(default={})
TASKS_DB_SETTINGS = SETTINGS | {
    "INSTALLED_APPS": [*SETTINGS["INSTALLED_APPS"], "django_tasks_db"],
    "TASKS": {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
}
