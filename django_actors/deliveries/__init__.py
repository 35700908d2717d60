"""The deliveries engine: an outbox for work that is slow or external, and is sent at least once.

A *delivery* is a row that is inserted in the caller's transaction, and later handed to a function
outside any transaction. That function and its options are the delivery's *channel*. The public API
is `django_actors.outbox`.

The life of a delivery

    enqueue --> pending --claim--> in_flight --ack--> success | suppressed | dead
                 |   ^              |  |  ^                                   |
                 |   +- retry, -----+  +--+ taken over by a later claim,      |
                 |   |  snooze, release     once this claim has expired       |
                 |   +---------------- an operator's retry -------------------+
                 +-- cancelled or expired --> suppressed if no send ever began, else dead

Read these in order:

    enqueue   checks the arguments and inserts the row, or finds the row of an idempotency key
    claim     takes due deliveries, in one short transaction
    fairness  tells the claim which due deliveries are next
    send      calls the channel's function, in no transaction, and takes its verdict
    ack       stores the verdict, in another short transaction
    store/    has all the SQL

A worker (`worker.sends`, `worker.acks`) and `testing.drain` call claim, send and ack in order.
These modules help the steps, and never call back into them:

    claim_request   what a claim is asked for, and what it returns
    ordering        makes a claim respect order keys
    delayed         makes delayed deliveries ready once they are due
    resuming        lets a worker skip index entries that an old snapshot keeps
    limits          a channel's `rate`, `rate_per_key` and `max_in_flight`
    held_claims     extends, confirms or gives back a claim before its ack
    digests         locks all the deliveries of one digest
    outcomes        what follows a failure or an end: the failure list, report, log and signal
    claimed_records groups a claim's records by send, and decodes their payloads
    verdicts        the verdicts that only the library gives
    send_host       what a send needs to know of the worker's process
    running         what a running send can ask and do: `interrupted()`, `save_progress()`, ...
    recovery        frees the claims of a worker process that is known to have ended
    mail_addresses  indexes email by address, so that it can be erased

These modules serve the rest of the public API:

    manual_claim    `Delivery.objects.claim()`, for a project that sends deliveries itself
    lifecycle       cancel, retry, pause and resume
    wait            `outbox.wait()`

Terms

claim
    The right to send some deliveries until an expiry, which the holder can extend. Its *credential*
    is the holder's name, the time, and the row's count of claims. An ack must present it, so a
    worker whose claim was taken over can write nothing. "A claim" also names the transaction that
    takes such claims, on many deliveries at once.
verdict, ack
    A verdict is a send's outcome: `Success`, `Retry`, `Snooze` (try later, and count no attempt),
    `Dead` (failed for good) or `Suppressed` (deliberately not sent). An ack stores the verdict.
report
    A message that tells an actor how a delivery ended. It goes to the operation that was given as
    `reply_to`, and is enqueued in the transaction that ends the delivery.
digest
    Deliveries with one channel, recipient and digest key, which are claimed and sent together.
delivery queue
    A channel's single deliveries, or its digests.
fairness key
    A label given at the enqueue, such as a customer's id. Within one priority, claims serve the
    keys round robin, so that no key's backlog delays another key.
queue position (column `track`)
    One number that sorts a queue's pending rows. It says whether a row is *ready* to be claimed
    when due, *delayed* (it has a fairness key and may not be due), *blocked* behind its order key,
    or *new* (it has an order key that no claim has checked yet).
order group (column `convoy`)
    The unfinished deliveries with one channel and order key. Only the group's *head* can be
    claimed, and whatever ends the head *promotes* the next row. If that cannot be done at once, a
    *pending promotion* (model `Vacancy`) leaves it to a later claim.
rate-limit row (model `Gate`)
    How much of its rate a channel or a fairness key has used. The row of the whole channel is also
    the *channel lock*. A claim's *budget* is how many sends the limits still allow.

Locks are taken in this order: the channel lock, deliveries, then messages (for reports). A claim
skips whatever is locked. This package and `django_actors.mailbox` import nothing of each other,
and meet only in `django_actors.reports`.
"""
