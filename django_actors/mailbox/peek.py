"""Run a query on the state as it is committed, whatever mail is waiting. Nothing is stored."""

from django_actors import tenants
from django_actors.db import Database
from django_actors.db.savepoints import Savepoints
from django_actors.mailbox import outcomes, ownership
from django_actors.mailbox.state import State
from django_actors.mailbox.store.rows import InstanceRow, MessageRow
from django_actors.mailbox.turn import Interrupted, PreparedTurn
from django_actors.mailbox.wait import CallResult


def peek(db: Database, message: MessageRow, instance: InstanceRow) -> CallResult | None:
    """None if it failed and has attempts left. Raises `Unrunnable` if the code is lacking."""
    ownership.require_use(db, message.address, tenants.of_carried(message.carried), instance)
    try:
        attempt = PreparedTurn(Savepoints(db), message, State.of(message.address, instance)).run(
            own=True
        )
    except Interrupted as interrupted:
        raise interrupted.error from interrupted.error.__cause__
    outcomes.record(attempt)
    return CallResult.of(attempt) if attempt.finished else None
