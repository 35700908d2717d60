"""Runs one *turn*: the project's operation for one message, on the actor's state.

A *secret* is a value that the project has declared secret. It is stored encrypted, and is masked
in errors. `state.kind` is the registered description of the actor's class.

The turn runs inside its own savepoint, and with the context values that the message carried from
its sender. An exception rolls back the savepoint, and becomes a failed `Attempt`. This module
stores no outcome: `mailbox.saving` saves the attempts and the new state.
"""

import sys
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

from django.db import InterfaceError

from django_actors import carried
from django_actors.codec import dumps
from django_actors.codec.redaction import OpenedSecrets
from django_actors.conf import settings
from django_actors.current_turn import Turn
from django_actors.db.execution_context import ExecutionContext
from django_actors.db.turn_scope import Savepoints, TurnScope
from django_actors.db.writes import watching_writes
from django_actors.exceptions import InvalidPayload, PayloadTooLarge, SecretUnavailable
from django_actors.mailbox import outcomes, reminders
from django_actors.mailbox.state import Encoded, State
from django_actors.mailbox.store.rows import Attempt, MessageRow
from django_actors.records import CurrentMessage, MessageStatus
from django_actors.registry import Unrunnable
from django_actors.reports import decode_report
from django_actors.telemetry import telemetry


class TransactionLost(Exception):
    """A deadlock, a lock time-out or a lost connection has undone the turn's whole transaction."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class PreparedTurn:
    """A message together with the code and the state that its turn needs.

    Creating or running one raises `Unrunnable` if this process lacks the code or an encryption key.
    The message is then left for another process, and spends no attempt. `earlier_turns` is how many
    turns of the same batch have run before this one.
    """

    def __init__(
        self, savepoints: Savepoints, message: MessageRow, state: State, earlier_turns: int = 0
    ) -> None:
        self.db = db = savepoints.db
        self.savepoints, self.message, self.state = savepoints, message, state
        self.operation = state.operation(message.operation)
        if message.schedule:
            reminders.require_known_schedule(message.schedule)
        # A *carrier* is project code that restores one context value, such as the tenant. If the
        # message has a value that separates tenants, it must not run without that carrier.
        if message.carried.isolated_by and (
            why := carried.missing_carrier_reason(message.carried.isolated_by)
        ):
            raise Unrunnable(why)
        # Long arguments are read from the database on first use. Inside the turn, that read would
        # make the turn open its savepoint, which is otherwise opened only if the turn runs SQL.
        self._arguments = message.arguments
        self.turn = Turn(db, message.address, message.request_id, self.operation, earlier_turns)
        self._context_at_end: ExecutionContext | None = None
        self._result_fields_set: str | None = None
        self._actor: object = None
        #: The secrets that the turn has decrypted. Set by `run`.
        self.secrets: OpenedSecrets

    def run(self, *, is_callers_own: bool) -> Attempt:
        """Run the turn, and return how it ended. The state changes only if the turn completes.

        A caller's own message runs with the caller's context variables. Any other message gets a
        clean context, so that nothing leaks from the request that happens to run it.
        """
        run = self._attempt_noting_secrets
        attempt = (
            run(is_callers_own)
            if is_callers_own
            else ExecutionContext.empty().run(run, is_callers_own)
        )
        attempt.context = self._context_at_end
        return attempt

    def _attempt_noting_secrets(self, is_callers_own: bool) -> Attempt:
        """Run the turn while collecting each secret that it decrypts, to mask them in any error."""
        self.secrets = OpenedSecrets()
        with self.secrets:
            return self._attempt(is_callers_own)

    def _attempt(self, is_callers_own: bool) -> Attempt:
        """Run the operation inside its savepoint (`scope`), and classify any exception."""
        message, connection = self.message, self.db.connection
        scope, already_handling = TurnScope(self.savepoints, message.carried), sys.exception()
        try:
            if carried.active_carriers() or settings.TELEMETRY:
                with self._span(), self.turn, scope, carried.restoring(message.carried.values):
                    try:
                        result, state = self._run_operation()
                    finally:
                        self._context_at_end = ExecutionContext.current()
            else:
                # The same, but quicker, for a project with no carriers and no telemetry.
                with self.turn, scope:
                    result, state = self._run_operation()
        except Unrunnable:
            raise
        except SecretUnavailable as error:
            raise Unrunnable(str(error).removesuffix(".")) from error
        except BaseException as error:
            # Some exceptions are for the process and not the message, such as `KeyboardInterrupt`.
            # They may be hidden in the error's chain, which ends at what was being handled before.
            if cause := outcomes.error_that_stops_caller(error, is_callers_own, already_handling):
                raise cause from cause.__cause__
            if self._actor is not None and self.state.kind.state.has_secrets:
                # The turn may have put a new secret in its state.
                self.secrets.add_secrets(vars(self._actor))
            if connection.closed_in_transaction and connection.in_atomic_block:
                closed = InterfaceError("The connection was closed during the turn.")
                raise TransactionLost(closed) from error
            if scope.lost_transaction(error):
                raise TransactionLost(error) from error
            return outcomes.attempt_that_raised(self.db, message, error, self.secrets)
        finally:
            # The next turn reuses only those parts of a large state that nothing else refers to.
            self._actor = None
        if state:
            self.state.store(state)
        attempt = Attempt(message, MessageStatus.COMPLETED, message.attempts + 1, result)
        attempt.result_fields_set = self._result_fields_set
        attempt.changed_reminders = self.turn.changed_reminders
        return attempt

    def _span(self) -> AbstractContextManager[object]:
        """Return the telemetry span of the turn."""
        message, recorder = self.message, telemetry()
        work, trace = message.work, message.carried.trace
        # The time in the queue is recorded once, at the first run. A call, with no id, never
        # queued.
        if message.id and not (message.attempts or message.conflicts):
            recorder.waited(work, message.queued_at)
        # The span of a repeating reminder only links to the sender's trace. If every occurrence
        # were a child span, that trace would never end.
        parent, links = (None, [trace]) if message.schedule else (trace, [])
        return recorder.processing(work, message.request_id, message.attempts + 1, parent, links)

    def _run_operation(self) -> tuple[str | None, Encoded | None]:
        """Call the operation. Return its encoded result, and the new state unless a query."""
        message, operation, state, turn = self.message, self.operation, self.state, self.turn
        if operation.report_type:
            # The operation is a `reply_to`, whose argument is a report of how other work ended.
            arguments = decode_report(operation, self._arguments, message.fields_set)
        else:
            arguments = operation.decode_arguments(self._arguments, message.fields_set)
        current = CurrentMessage(message.request_id, message.idempotency_key, message.attempts + 1)
        actor_id = message.address.actor_id
        values = state.load()
        self._record_caller_text(arguments, values)
        actor = state.kind.build(values, actor_id=actor_id, current_message=current)
        self._actor = actor
        # A test may have replaced the method with a mock, which is then called instead.
        is_patched = state.kind.is_patched(operation.name)
        method = (
            getattr(actor, operation.name) if is_patched else MethodType(operation.function, actor)
        )
        if operation.is_query:
            # For a query, `about_to_write` raises.
            with watching_writes(turn.about_to_write):
                result = method(**arguments)
            state.require_unchanged(vars(actor), turn)
        else:
            result = method(**arguments)
            actor.actor_before_save()
        self.db.require_unbroken("The turn")
        # This fails a turn that called `remind(...)`, but never gave the reminder its arguments.
        turn.require_reminders_set()
        try:
            text = operation.result.encode(result, limit=settings.MAX_PAYLOAD_BYTES)
            encoded = None if operation.is_query else state.encode(vars(actor))
        except (InvalidPayload, PayloadTooLarge) as error:
            raise outcomes.UnstorableOutcome(error) from error
        self._result_fields_set = operation.result.fields_set_of(result)
        return None if result is None else text, encoded

    def _record_caller_text(self, arguments: dict[str, Any], state: dict[str, Any]) -> None:
        """Tell the masking of errors which text callers chose, in this message or in earlier ones.

        `add` masks the values of a secret type, and treats all other text as the callers'.
        `add_json` treats all of its text so. The callers' text is left unmasked, even if it equals
        a secret. Otherwise a caller could send a guess at a secret, and see from the masked error
        that the guess was right.
        """
        message, secrets = self.message, self.secrets
        secrets.add_json(dumps([message.address.actor_id, message.idempotency_key]))
        # The stored text may hold an unencrypted secret, from before the field was made secret. So
        # the decoded values are used, in which the type says what is secret.
        if self.operation.arguments.has_secrets:
            secrets.add(list(arguments.values()))
        else:
            secrets.add_json(self._arguments)
        if self.state.kind.state.has_secrets:
            secrets.add(list(state.values()))
        else:
            secrets.add_json(*self.state.text_parts)
