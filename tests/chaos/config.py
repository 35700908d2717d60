"""The names and numbers that several modules of the chaos run must agree on.

`tests/chaos/__init__.py` explains the run. This module imports nothing of Django, so the command
line can use it before Django is set up.
"""

import base64

# The names of the programs. A program's log has its name, and so has its journal, if any.

CALLERS = [f"caller{number}" for number in range(3)]
MESSAGE_SCENARIOS = "message-scenarios"
FEATURE_SCENARIOS = "feature-scenarios"
ORDERED_PRODUCER = "ordered-producer"
#: The processes that use other features beside the bank. They are killed and frozen too.
SIDE_LOADS = [MESSAGE_SCENARIOS, ORDERED_PRODUCER, FEATURE_SCENARIOS]
PROBER = "prober"
WATCHER = "watcher"
TASK_PRODUCER = "task-producer"
QUICK_PRODUCER = "quick-producer"
#: The worker that is never killed or frozen, so that its memory and connections can be measured.
STEADY_WORKER = "steady"
#: The other workers of the bank and the side-loads. They are killed and frozen.
TARGET_WORKERS = ["worker0", "worker1"]
BANK_WORKERS = [STEADY_WORKER, *TARGET_WORKERS]
#: The worker that runs only actors of `QUICK_TYPE`. It is killed and frozen inside shared commits.
QUICK_WORKER = "quick-worker"
#: The workers of `TASK_QUEUE`. They are killed, frozen and deployed.
TASK_WORKERS = ["task-worker0", "task-worker1"]
#: The workers that run turns, and that faults are aimed at.
TURN_TARGETS = [*TARGET_WORKERS, QUICK_WORKER]
#: The workers that have `--processes 2`, except on SQLite.
WITH_TWO_PROCESSES = ["worker0"]

# The actor types and channels that are named outside the modules that declare them.

ACCOUNT_TYPE = "chaos.Account"
SCENARIO_TYPE = "chaos.MessageScenario"
BACKLOGGED_TYPE = "chaos.Backlogged"
PROBE_TYPE = "chaos.Probe"
QUICK_TYPE = "chaos.Quick"
QUICK_CHANNEL = "chaos.quick"
RECEIPT_CHANNEL = "chaos.receipt"
PROBE_CHANNEL = "chaos.probe"
ORDERED_CHANNEL = "chaos.ordered"
FAIRNESS_CHANNEL = "chaos.fairness"
TASK_QUEUE = "chaos"
TASK_CHANNEL = f"task:{TASK_QUEUE}"

#: The ids of the bank's actors.
ACCOUNTS = [f"a{number}" for number in range(24)]
OPENING_BALANCE = 5_000

#: The number of threads that run turns in each worker process.
WORKER_THREADS = 2
#: The number of receipts that each worker process may send at once.
RECEIPT_CONCURRENCY = 2
#: The library's settings of the same names, in seconds. They are short so that recovery is quick.
TURN_TIMEOUT = 2
CLAIM_TTL = 2
#: The seconds of a freeze that outlasts both of those time-outs.
LONG_FREEZE = max(TURN_TIMEOUT, CLAIM_TTL) + 1.5
#: The most seconds that a probe may wait. A worker may take a probe just before a long freeze.
LONGEST_WAIT = LONG_FREEZE + 2.5
#: The task workers' `CLAIM_TTL`. A supervisor lets a worker process hang for at least 2.5 s, so
#: with a shorter claim, that process's children could overlap another run by design.
TASK_CLAIM_TTL = 4
#: The seconds of a freeze that outlasts such a claim.
LONG_TASK_FREEZE = TASK_CLAIM_TTL + 1.5
#: The `max_memory` of `TASK_QUEUE`, in bytes.
TASK_MAX_MEMORY = 200 * 1024 * 1024
#: The seconds by which the scenarios delay their messages, reminders and deliveries.
DELAY = 0.2
#: The seconds between two occurrences of the schedule.
SCHEDULE_INTERVAL = 0.5

#: The setting `ENCRYPTION_KEYS`: the new key, and then the old key.
ENCRYPTION_KEYS = [base64.urlsafe_b64encode(word * 8).decode() for word in (b"new.", b"old.")]
