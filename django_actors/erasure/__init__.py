"""Delete an actor's or a person's data on request: destroy, purge and erase.

**Destroy** (`destroy.py`, behind `ref.destroy()`) is one transaction that locks the actor. It
deletes the actor's state, messages, reminders and idempotency keys. What the actor has sent stays.

**Purge** (`purge.py`, behind `ref.destroy(purge=True)`) destroys the actor, and then removes what
its turns sent. Every such message and delivery has a hash of the actor's type and id in its
indexed `sender` column, so the purge needs nothing of the actor to find them.

**Erase** (`deliveries.py`, behind `outbox.erase(recipient)`) deletes the deliveries to one
recipient. For an email address, it also removes that address from the `cc`, `bcc` and `reply_to` of
mail to other people (`mail_addresses.py`).

A purge and an erasure take many short transactions. What is left after any of them can still be
found from the actor's address or from the recipient, so a run that was cut short is finished by
running it again. Neither touches the rows of another tenant, unless the purged actor is one that
all tenants share (`actor_shared`).

What happens to each kind of row:

- A delivery is deleted, whether or not it has been sent. If a worker has claimed it, the erasure
  first holds its lock for a second, so that no send can start once the erasure has returned.
- A finished message to another actor is deleted (`messages.py`). An unfinished message still runs:
  the erasure sets its `erased_arguments` column, and the message is deleted when it ends.
- A report is the message that tells a `reply_to` operation how a message or a delivery ended. It
  repeats that work's payload or result. A report is *emptied*: it keeps only how the work ended,
  and is still delivered. Reports are found by `sent_by` (the id of the work), by `sender`, and by
  `concerns` (a hash of the delivery's recipient or of the message's sender). The last two still
  work after the work itself has been pruned.
- A key hash (`KeyHash`) is what pruning leaves of an idempotency key. Destroy deletes the hashes of
  keys that were sent to the actor, and purge and erase delete those of the deliveries that they
  cover. A message that a purged actor sent leaves its hash, so that the key cannot run twice.
- Entries in Django's admin log lose a purged actor's id (`admin_log.py`).

Locks are taken in the library's usual order: the actor, then deliveries, then messages.
"""
