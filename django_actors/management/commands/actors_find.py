"""`manage.py actors_find`: print one message's outcome, found by request id or idempotency key.

A finished message is deleted, or *pruned*, after the retention time. Its key is still known to have
been used, and the command reports that with an exit code of its own.
"""

import json
from itertools import product
from types import SimpleNamespace
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ObjectDoesNotExist
from django.core.management.base import CommandError, CommandParser
from django.core.serializers.json import DjangoJSONEncoder

from django_actors.authorization import SYSTEM
from django_actors.codec import masked
from django_actors.db import database
from django_actors.exceptions import MessagePruned
from django_actors.identifiers import Address, exact_id
from django_actors.management.command import ActorsCommand, printable, unknown_actor_type_error
from django_actors.models import Message
from django_actors.operating.criteria import is_storable, pasted_uuid, readings
from django_actors.operating.pruned import pruned_at
from django_actors.registry import actor_types

#: Exit codes.
PRUNED, NOT_FOUND = 3, 4

_NOT_FOUND_TEXT = (
    "No such message was found. One that was pruned is known only by its key, while its actor "
    "remembers that."
)


class Command(ActorsCommand):
    help = "Show a message's outcome. Exits 0 if it is found, 3 if pruned, 4 if not found."
    action = "view_message"

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("request_id", nargs="?", metavar="REQUEST_ID")
        parser.add_argument("--type", metavar="T", help="the actor type")
        parser.add_argument("--id", metavar="I", help="the actor id")
        parser.add_argument("--key", metavar="K", help="the idempotency key")
        parser.add_argument("--as-user", metavar="NAME", help="find only what this user could")
        parser.add_argument("--json", action="store_true", help="print one JSON object")

    def run(self, **options: Any) -> None:
        context = SYSTEM if options["as_user"] is None else _user(options["as_user"])
        selector = _selector(options)
        message, is_pruned = _look_up(selector, context)
        if is_pruned:
            address, key = selector["reference"].actor_address, options["key"]
            if options["json"]:
                answer = {"status": "pruned", "idempotency_key": key, **address._asdict()}
                self.stdout.write(json.dumps(answer))
            words = (
                f"The key {key!r} was used on {address}. Its message was pruned, so the outcome is "
                "unknown. The key will not run again."
            )
            raise CommandError(printable(words), returncode=PRUNED)
        if message is None:
            if options["json"]:
                self.stdout.write(json.dumps({"status": "not_found"}))
            raise CommandError(
                f"{_NOT_FOUND_TEXT}{_advice(options, context)}", returncode=NOT_FOUND
            )
        facts = _facts(message)
        if options["json"]:
            self.stdout.write(json.dumps(facts, cls=DjangoJSONEncoder))
            return
        for name, value in facts.items():
            if value is not None:
                as_json = name in ("result", "error", "rejection")
                text = json.dumps(value, ensure_ascii=False) if as_json else value
                self.stdout.write(f"{name.replace('_', ' '):<16} {printable(text)}")


def _selector(options: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments for `Message.objects.find_by` that the options stand for."""
    given = [options[name] is not None for name in ("type", "id", "key")]
    if options["request_id"] is not None and not any(given):
        typed = options["request_id"]
        return {"request_id": pasted_uuid(typed, "REQUEST_ID") or typed}
    if options["request_id"] is not None or not all(given):
        raise CommandError("Give a REQUEST_ID, or all of --type, --id and --key.", returncode=2)
    address = Address(exact_id(options["type"].strip(), "--type"), exact_id(options["id"], "--id"))
    # A stand-in for an actor reference, because this process need not have the actor's class.
    return {"idempotency_key": options["key"], "reference": SimpleNamespace(actor_address=address)}


def _look_up(selector: dict[str, Any], context: Any) -> tuple[Message | None, bool]:
    """Return the message or None, and whether there was a message that has been pruned."""
    try:
        message = Message.objects.find_by(**selector, authorization_context=context)
    except MessagePruned:
        return None, True
    return message, message is None and context is SYSTEM and _was_used(selector)


def _was_used(selector: dict[str, Any]) -> bool:
    """Return whether the key belonged to a pruned message, without any authorization.

    `find_by` does not report a pruned message whose arguments are no longer stored, because the
    project's authorization hook needs the arguments to decide.
    """
    key = selector.get("idempotency_key", "")
    return is_storable(key) and bool(
        pruned_at(database(), selector["reference"].actor_address, key)
    )


def _advice(options: dict[str, Any], context: Any) -> str:
    """Return advice for a key that was not found: a likely spelling, or an unknown actor type."""
    if options["type"] is None:
        return ""
    # Only a suggestion: a script that asks about the key "a." must not get the outcome of "a".
    for id_, key in product(readings(options["id"]), readings(options["key"])):
        if any(_look_up(_selector({**options, "id": id_, "key": key}), context)):
            return printable(f" Did you mean --id {id_!r} --key {key!r}?")
    name = options["type"].strip()
    return "" if name in actor_types else f" {unknown_actor_type_error(name)}"


def _user(name: str) -> Any:
    try:
        return get_user_model()._default_manager.get_by_natural_key(name.strip())
    except (ObjectDoesNotExist, ValueError):
        raise CommandError(f"There is no user {name!r}.", returncode=2) from None


def _facts(message: Message) -> dict[str, Any]:
    """Return the fields to print, with any secret in the result masked."""
    error = message.error
    return {
        "request_id": message.request_id,
        "actor_type": message.actor_type,
        "actor_id": message.actor_id,
        "operation": message.operation,
        "idempotency_key": message.idempotency_key,
        "status": message.status,
        "result": masked(message.result),
        "error": error and {"name": error["name"], "message": error["message"]},
        "rejection": message.rejection,
        "attempts": message.attempts,
        "created_at": message.created_at,
        "due_at": message.due_at,
        "finished_at": message.finished_at,
    }
