"""The names and numbers that several modules of the chaos run must agree on.

`tests/chaos/__init__.py` explains the run. This module imports nothing of Django, so the command
line can use it before Django is set up.
"""

import base64

# The names of the child processes. A process's log has its name, and so has its journal, if any.

CALLERS = [f"caller{number}" for number in range(3)]
MESSAGE_SCENARIOS = "message-scenarios"
FEATURE_SCENARIOS = "feature-scenarios"
ORDERED_PRODUCER = "ordered-producer"
#: The processes that use other features beside the bank. They are killed and frozen too.
SIDE_LOADS = [MESSAGE_SCENARIOS, ORDERED_PRODUCER, FEATURE_SCENARIOS]
PROBER = "prober"
WATCHER = "watcher"
#: The worker that is never killed or frozen, so that its memory and connections can be measured.
STEADY_WORKER = "steady"
#: The workers that are killed and frozen.
TARGET_WORKERS = ["worker0", "worker1"]
WORKERS = [STEADY_WORKER, *TARGET_WORKERS]

# The actor types and channels that are named outside the modules that declare them.

ACCOUNT_TYPE = "chaos.Account"
SCENARIO_TYPE = "chaos.MessageScenario"
BACKLOGGED_TYPE = "chaos.Backlogged"
PROBE_TYPE = "chaos.Probe"
RECEIPT_CHANNEL = "chaos.receipt"
PROBE_CHANNEL = "chaos.probe"
ORDERED_CHANNEL = "chaos.ordered"
FAIRNESS_CHANNEL = "chaos.fairness"

#: The ids of the bank's actors.
ACCOUNTS = [f"a{number}" for number in range(24)]
OPENING_BALANCE = 5_000

#: The number of threads that run turns in each worker.
WORKER_THREADS = 2
#: The number of receipts that each worker may send at once.
RECEIPT_CONCURRENCY = 2
#: The library's settings of the same names, in seconds. They are short so that recovery is quick.
TURN_TIMEOUT = 2
CLAIM_TTL = 2
#: The seconds of a freeze that outlasts both of those time-outs.
LONG_FREEZE = max(TURN_TIMEOUT, CLAIM_TTL) + 1.5
#: The most seconds that a probe may wait. A worker may take a probe just before a long freeze.
LONGEST_WAIT = LONG_FREEZE + 2.5
#: The seconds by which the scenarios delay their messages, reminders and deliveries.
DELAY = 0.2
#: The seconds between two occurrences of the schedule.
SCHEDULE_INTERVAL = 0.5

#: The setting `ENCRYPTION_KEYS`: the new key, and then the old key.
ENCRYPTION_KEYS = [base64.urlsafe_b64encode(word * 8).decode() for word in (b"new.", b"old.")]
