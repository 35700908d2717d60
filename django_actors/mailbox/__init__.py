"""The mailbox engine: stores an actor's messages, and runs them one at a time, in order.

A *message* asks one actor to run one operation. A *turn* is one run of that operation. A turn runs
inside a transaction that holds the lock on the actor's row, and the actor's new state commits
together with the message's outcome. So a crash rolls back both, and an actor needs no lease. The
turns of one actor that share a transaction are a *batch*.

A message has one of these statuses:

    scheduled   Has a due time in the future. `timers` moves it to the end of the mailbox.
    pending     Is in the actor's mailbox. A failed turn leaves it there, to be tried again.
    completed   The operation returned.
    rejected    The operation raised `Rejected`.
    dead        The last attempt failed. `lifecycle` can put it back in the mailbox.
    cancelled   Was cancelled before it ran.

A **call** runs in the caller's own process, and needs no worker. Read it in this order:

1. `actors/handles.py` checks the arguments, and asks the authorization hook.
2. `call` locks the actor, and decides what to run: first any earlier messages, then the call.
3. `batch` runs turns on the locked actor, and `saving` stores the state and the outcomes.
4. `turn` runs the project's code for one message.
5. `store` has the SQL.

An **enqueued** message is stored by `enqueue`, which locks nothing. A worker then runs it:

1. `scheduler` chooses the actors to run next.
2. `start_markers` commits a marker on each of them, so that a crash leaves a trace.
3. `sharing` chooses the marked actors whose batches share a commit.
4. `worker_lock` locks those actors, and `worker_batch` runs a batch on each as a call does.
5. After a crash, `suspects` reruns each message of that batch alone, to find the cause.

A caller that waits for an enqueued message (`wait`) also runs the mailbox, if nobody else does.

This package imports nothing from `deliveries`. The two engines meet in `reports`.
"""
