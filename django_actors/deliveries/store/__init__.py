"""All the SQL of the deliveries engine. Only this package writes to the table of deliveries.

A function here runs in its caller's transaction. What to do, and in which order, is decided by the
modules of `django_actors.deliveries`, whose docstring defines the terms used here. Where databases
need different statements, this package makes the choice, so that its callers never have to.

A delivery is a row of the outbox. A claim reserves deliveries for a worker to send. An order group
is the deliveries that share an order key, of which only the first, the head, may be sent.

Two columns pack several facts into one number, and each has one module that does the arithmetic:

    positions     the column `track`: where a pending delivery sorts in its queue
    order_groups  the column `convoy`: a delivery's order group, and whether it is the group's head

The statements, in the order in which a delivery meets them:

    inserts       insert a delivery, and look up an idempotency key
    queues        which deliveries are due, a worker's poll, and pausing a channel
    claims        what a claim reads to choose its candidates
    delayed_rows  find and lock the delayed rows that have come due
    locked_rows   lock the chosen rows, and read their payloads
    rate_limits   lock, read and write the rate-limit rows
    transitions   `DeliveryStore`: each step from one status or queue position to the next

Off that path:

    monitoring    counts and lists for the status report, the admin and `actors_doctor`
    maintenance   the changes that `outbox.erase`, re-encryption and clock repair make

Many reads are shaped so that the database must walk one index in order and stop at a LIMIT. Their
cost then does not depend on the size of a backlog, or on the planner's statistics.
"""
