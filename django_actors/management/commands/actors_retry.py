"""`manage.py actors_retry`: retry dead messages and deliveries, chosen by id or by filters.

`operating.retry` selects and retries the rows. This module checks the options and the permissions,
and prints the result.
"""

from collections.abc import Iterator
from typing import Any

from django.core.management.base import CommandError, CommandParser

from django_actors.db import Database, database
from django_actors.exceptions import ActorBusy
from django_actors.identifiers import exact_id
from django_actors.management.command import ActorsCommand, actor_type_named, duration, printable
from django_actors.models import Delivery, Message
from django_actors.operating import retry
from django_actors.operating.criteria import pasted_uuid
from django_actors.operating.retry import Work
from django_actors.operating.status import task_function
from django_actors.records import MessageStatus
from django_actors.registry import get_channel
from django_actors.timing import clock

#: The command's filter options, and the column that each option is compared with.
_MESSAGE_FILTERS = {"type": "actor_type", "id": "actor_id", "operation": "operation"}
_DELIVERY_FILTERS = {"channel": "channel", "recipient": "recipient"}


class Command(ActorsCommand):
    help = (
        "Put dead messages and deliveries back, by id or by filters. Filters skip failed calls, "
        "whose callers were told that they failed."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("ids", nargs="*", metavar="ID", help="a request id or a delivery id")
        parser.add_argument("--type", metavar="T", help="messages of this actor type")
        parser.add_argument("--id", metavar="I", help="messages of this actor id")
        parser.add_argument("--operation", metavar="O", help="messages for this operation")
        parser.add_argument("--channel", metavar="C", help="deliveries on this channel")
        parser.add_argument("--recipient", metavar="R", help="deliveries to this recipient")
        parser.add_argument(
            "--since", type=duration, metavar="AGE", help="work that died in the last 2h, 7d, ..."
        )
        parser.add_argument("--all", action="store_true", help="all dead work")
        parser.add_argument("--dry-run", action="store_true", help="list it, and change nothing")

    def run(self, **options: Any) -> None:
        names = [*_MESSAGE_FILTERS, *_DELIVERY_FILTERS, "since"]
        filtered = options["all"] or any(options[name] is not None for name in names)
        if bool(options["ids"]) == filtered:
            raise CommandError(
                "Give either ids or filters (--type, --id, --operation, --channel, --recipient, "
                "--since, --all)."
            )
        db = database()
        rows = self._filtered(db, options) if filtered else self._named(db, options["ids"])
        count = busy = 0
        for group in retry.retried_together(db, rows):
            try:
                if not (options["dry_run"] or retry.retry_row(db, group[0])):
                    continue
            except ActorBusy as error:
                busy += len(group)
                self.stderr.write(printable(f"{_describe(group[0])}: {error}"))
                continue
            count += len(group)
            if options["verbosity"] > 1 or options["dry_run"]:
                for row in group:
                    self.stdout.write(printable(_describe(row)))
        self.stdout.write(f"{'Would retry' if options['dry_run'] else 'Retried'} {count:,}.")
        if busy:
            raise CommandError(f"{busy:,} could not be locked, and stay dead. Run this again.")

    def _named(self, db: Database, ids: list[Any]) -> list[Work]:
        """Return the dead rows with these ids. If any id is wrong, fail before retrying any row."""
        rows: dict[object, Work] = {}
        for given in ids:
            id_ = pasted_uuid(given, "ID")
            row = id_ and retry.find_by_public_id(db, id_)
            if not row:
                raise CommandError(
                    f"No message or delivery has the id {given!r}. None was retried."
                )
            self._authorize_for(type(row))
            if row.status != MessageStatus.DEAD:
                raise CommandError(f"{id_} is {row.status}, not dead. None was retried.")
            if isinstance(row, Message) and row.erased_arguments:
                raise CommandError(f"{id_} has lost its arguments to an erasure. None was retried.")
            rows[id_] = row
        return list(rows.values())

    def _filtered(self, db: Database, options: dict[str, Any]) -> Iterator[Work]:
        """Return the dead rows that the filter options select.

        A filter on messages leaves out all deliveries, and the other way round.
        """
        options = {**options, **_known_names(options["type"], options["channel"])}
        of_messages = _conditions(_MESSAGE_FILTERS, options)
        of_deliveries = _conditions(_DELIVERY_FILTERS, options)
        if of_messages and of_deliveries:
            raise CommandError("Filter either messages or deliveries, not both at once.")
        filters: dict[type[Work], dict[str, str]] = {}
        for model, own, other in (
            (Message, of_messages, of_deliveries),
            (Delivery, of_deliveries, of_messages),
        ):
            if not other:
                self._authorize_for(model)
                filters[model] = own
        since = options["since"]
        return retry.find_dead(
            db, filters, None if since is None else clock.duration(since, "--since")
        )

    def _authorize_for(self, model: type[Work]) -> None:
        self.authorize(f"retry_{model._meta.model_name}")


def _known_names(actor_type: str | None, channel: str | None) -> dict[str, str]:
    """Return the checked values of `--type` and `--channel`, or fail for an unknown name.

    A misspelt name would silently match nothing. A name that has dead rows is accepted even if this
    process lacks its code, because a worker may have the code.
    """
    names = {}
    dead = {"status": MessageStatus.DEAD}
    if actor_type is not None:
        stored = Message.objects.filter(**dead, actor_type=exact_id(actor_type, "--type"))
        names["type"] = actor_type if stored.exists() else actor_type_named(actor_type).name
    if channel is not None:
        sent = Delivery.objects.filter(**dead, channel=exact_id(channel, "--channel"))
        names["channel"] = channel if sent.exists() else get_channel(channel.strip()).name
    return names


def _conditions(filters: dict[str, str], options: dict[str, Any]) -> dict[str, str]:
    """Return the value that each column must have, for the filter options that were given."""
    return {
        column: exact_id(options[name], f"--{name}")
        for name, column in filters.items()
        if options[name] is not None
    }


def _describe(row: Work) -> str:
    if isinstance(row, Message):
        return f"{row.request_id} {row}"
    function = task_function(row.channel, row.recipient)
    return f"{row.delivery_id} {row.channel} {function or ''}".rstrip()
