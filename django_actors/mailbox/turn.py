"""One attempt at one message: the project's code, with what the message carries around it."""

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
from django_actors.db.savepoints import Savepoints
from django_actors.db.turn_scope import TurnScope
from django_actors.db.writes import watching_writes
from django_actors.exceptions import InvalidPayload, PayloadTooLarge, SecretUnavailable
from django_actors.mailbox import outcomes, reminders
from django_actors.mailbox.state import Encoded, State
from django_actors.mailbox.store.rows import Attempt, MessageRow
from django_actors.records import CurrentMessage, MessageStatus
from django_actors.registry import Unrunnable
from django_actors.reports import decode_report
from django_actors.telemetry import telemetry


class Interrupted(Exception):
    """A turn met a deadlock, a lock time-out or a lost connection. The transaction is lost."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class PreparedTurn:
    """Making it, or running it, raises `Unrunnable` if this process lacks the code or a key."""

    def __init__(
        self, savepoints: Savepoints, message: MessageRow, state: State, ended_before: int = 0
    ) -> None:
        self.db = db = savepoints.db
        self.savepoints, self.message, self.state = savepoints, message, state
        self.operation = state.operation(message.operation)
        if message.schedule:
            reminders.require_known_schedule(message.schedule)
        if message.carried.isolated_by and (why := carried.lacking(message.carried.isolated_by)):
            raise Unrunnable(why)
        # Long ones are read on first use, which inside the turn would cost it a savepoint.
        self._arguments = message.arguments
        self.turn = Turn(db, message.address, message.request_id, self.operation, ended_before)
        self._left: ExecutionContext | None = None
        self._result_fields_set: str | None = None
        self._actor: object = None
        #: What the attempt has opened, once it has run.
        self.secrets: OpenedSecrets

    def run(self, *, own: bool) -> Attempt:
        """Only the caller's own message runs in the caller's surroundings."""
        run = self._attempt_noting_secrets
        attempt = run(own) if own else ExecutionContext.clean().run(run, own)
        attempt.around = self._left
        return attempt

    def _attempt_noting_secrets(self, own: bool) -> Attempt:
        self.secrets = OpenedSecrets()
        with self.secrets:
            return self._attempt(own)

    def _attempt(self, own: bool) -> Attempt:
        message, connection = self.message, self.db.connection
        scope, handled = TurnScope(self.savepoints, message.carried), sys.exception()
        try:
            if carried.active_carriers() or settings.TELEMETRY:
                with self._span(), self.turn, scope, carried.restoring(message.carried.values):
                    try:
                        result, state = self._perform()
                    finally:
                        self._left = ExecutionContext.present()
            else:
                with self.turn, scope:
                    result, state = self._perform()
        except Unrunnable:
            raise
        except SecretUnavailable as error:
            raise Unrunnable(str(error).removesuffix(".")) from error
        except BaseException as error:
            if cause := outcomes.stopping_cause(error, own, handled):
                raise cause from cause.__cause__
            if self._actor is not None and self.state.kind.state.has_secrets:
                # The turn may have put a new secret in its state.
                self.secrets.add_secrets(vars(self._actor))
            if connection.closed_in_transaction and connection.in_atomic_block:
                closed = InterfaceError("The connection was closed during the turn.")
                raise Interrupted(closed) from error
            if scope.lost_transaction(error):
                raise Interrupted(error) from error
            return outcomes.raised(self.db, message, error, self.secrets)
        if state:
            self.state.store(state)
        attempt = Attempt(message, MessageStatus.COMPLETED, message.attempts + 1, result)
        attempt.result_fields_set = self._result_fields_set
        attempt.changed_reminders = self.turn.changed_reminders
        return attempt

    def _span(self) -> AbstractContextManager[object]:
        message, recorder = self.message, telemetry()
        work, trace = message.work, message.carried.trace
        if message.id and not (message.attempts or message.conflicts):
            recorder.waited(work, message.queued_at)
        # A repeating reminder's trace would never end.
        parent, links = (None, [trace]) if message.schedule else (trace, [])
        return recorder.processing(work, message.request_id, message.attempts + 1, parent, links)

    def _perform(self) -> tuple[str | None, Encoded | None]:
        message, operation, state, turn = self.message, self.operation, self.state, self.turn
        if operation.report_type:
            arguments = decode_report(operation, self._arguments, message.fields_set)
        else:
            arguments = operation.decode_arguments(self._arguments, message.fields_set)
        current = CurrentMessage(message.request_id, message.idempotency_key, message.attempts + 1)
        actor_id = message.address.actor_id
        values = state.load()
        self._note_input(arguments, values)
        actor = state.kind.build(values, actor_id=actor_id, current_message=current)
        self._actor = actor
        is_patched = state.kind.is_patched(operation.name)
        method = (
            getattr(actor, operation.name) if is_patched else MethodType(operation.function, actor)
        )
        if operation.is_query:
            with watching_writes(turn.about_to_write):
                result = method(**arguments)
            state.require_unchanged(vars(actor), turn)
        else:
            result = method(**arguments)
            actor.actor_before_save()
        self.db.require_unbroken("The turn")
        turn.require_reminders_set()
        try:
            text = operation.result.encode(result, limit=settings.MAX_PAYLOAD_BYTES)
            encoded = None if operation.is_query else state.encode(vars(actor))
        except (InvalidPayload, PayloadTooLarge) as error:
            raise outcomes.Unstorable(error) from error
        self._result_fields_set = operation.result.fields_set_of(result)
        return None if result is None else text, encoded

    def _note_input(self, arguments: dict[str, Any], state: dict[str, Any]) -> None:
        """Note the text that callers may have chosen, in this message or in earlier ones."""
        message, secrets = self.message, self.secrets
        secrets.add_json(dumps([message.address.actor_id, message.idempotency_key]))
        for codec, stored, values in (
            (self.operation.arguments, self._arguments, arguments),
            (self.state.kind.state, self.state.text, state),
        ):
            # The stored text may hold a secret in the clear, from before its hint was a secret.
            if codec.has_secrets:
                secrets.add(list(values.values()))
            elif stored:
                secrets.add_json(stored)
