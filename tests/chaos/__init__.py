"""The chaos run: real processes use the library while faults hit them, and checks judge the result.

Start one with `python -m tests.chaos`. `docs/proof.md` has the results of the long runs.

How a run works
---------------

1. `__main__.py` creates a throwaway database, and a folder for the run's files.

2. `processes.py` starts the *programs*, and restarts each one that is killed:

   - six workers, each a *tree* of a supervisor, worker processes and children (`workers.py`,
     `process_tree.py`). Three serve the bank and the side-loads. One of those, the *steady worker*,
     is never killed or frozen, so that its memory and connections can be measured
     (`resources.py`). The two *task workers* run the tasks of the task producer, and the *quick
     worker* runs the messages of the quick producer;
   - three *callers*, which move money between account actors (`bank.py`). This is the main load;
   - three *side-loads*, which use the features that the bank does not: delays, reminders, cancel,
     retry and pruning (`message_scenarios.py`); order keys and `max_in_flight`
     (`ordered_deliveries.py`); and priorities, rates, secrets, erasure and expiry
     (`feature_scenarios.py`);
   - the *task producer*, which enqueues tasks that crash, leak or hang, among innocent ones
     (`task_load.py`). No fault is aimed at it;
   - the *quick producer*, which gives many actors a quick message or two, so that workers share
     commits between them (`shared_commits.py`). No fault is aimed at it;
   - the *prober*, which measures how long new work waits to start (`probes.py`), and the *watcher*,
     which follows two accounts through a live query (`live_queries.py`). No fault is aimed at them.

   The workers also run a schedule (`schedules.py`), and the bank's work carries a value and a trace
   from its sender (`carried_context.py`).

3. Each process records what it is about to do, and what it was told, in a *journal*: a file that
   survives the process's SIGKILL (`journal.py`). A program that cannot tell whether a step
   committed does the step again, as a real client would. The tests' own actors never guard against
   a repeat. A send also looks for another run of its own delivery (`overlaps.py`).

4. `faults.py` spreads the faults evenly over the callers' work. It kills (SIGKILL) and freezes
   (SIGSTOP) a whole program, or one process of a worker. It deploys task workers (SIGTERM, and then
   SIGKILL), cuts connections, and crashes the database server or, in a cluster, one node
   (`cluster_faults.py`). Some kills and freezes hit at a *pause point*, such as between a send and
   its ack (`coordination.py`), or inside a shared commit (`shared_commit_faults.py`).
   `fault_history.py` records what each fault hit, and when.

5. When the callers have finished, the run *winds down*: the side-loads stop, the workers finish all
   remaining work, and the programs are sent SIGTERM.

6. `evidence.py` reads the journals and the database. Each *check* is a function that takes this
   evidence and yields a sentence for each violation of one guarantee. What should have happened
   comes from the journals, and the library's tables are only compared with that. `checks.py` has
   the bank's checks and the list of all checks. The other checks stand beside the load they judge.

7. The report shows figures, then "ok" or "FAILED" for each check, under the function's name.

Testing the checks
------------------

A check that cannot fail proves nothing. `sabotages/` has deliberate bugs, each with the name of
the check that must catch it, and `python -m tests.chaos.broken` makes a run with each bug.
"""
