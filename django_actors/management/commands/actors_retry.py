from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.db.models import QuerySet

from django_actors.exceptions import ActorBusy
from django_actors.identifiers import exact_id, parse_uuid
from django_actors.management.command import ActorsCommand, actor_type_named, duration, printable
from django_actors.models import Delivery, Message
from django_actors.records import MessageStatus
from django_actors.registry import get_channel
from django_actors.services.retry import retried_with, retry_delivery, retry_message
from django_actors.timing import clock

BATCH = 200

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
        rows = self._filtered(options) if filtered else self._named(options["ids"])
        count = busy = 0
        for group in _groups(rows):
            try:
                if not (options["dry_run"] or _retry(group[0])):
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

    def _named(self, ids: list[Any]) -> list[Message | Delivery]:
        """All of them or, if one is wrong, none."""
        rows: dict[object, Message | Delivery] = {}
        for given in ids:
            id_ = parse_uuid(given, "ID")
            row = id_ and (
                Message.objects.filter(request_id=id_).first()
                or Delivery.objects.filter(delivery_id=id_).first()
            )
            if not row:
                raise CommandError(
                    f"No message or delivery has the id {given!r}. None was retried."
                )
            self._authorize_for(type(row))
            if row.status != MessageStatus.DEAD:
                raise CommandError(f"{id_} is {row.status}, not dead. None was retried.")
            rows[id_] = row
        return list(rows.values())

    def _filtered(self, options: dict[str, Any]) -> Iterator[Message | Delivery]:
        options = {**options, **_known_names(options["type"], options["channel"])}
        of_messages = _conditions(_MESSAGE_FILTERS, options)
        of_deliveries = _conditions(_DELIVERY_FILTERS, options)
        if of_messages and of_deliveries:
            raise CommandError("Filter either messages or deliveries, not both at once.")
        selected: list[QuerySet[Any]] = []
        if not of_deliveries:
            selected.append(Message.objects.filter(**of_messages, is_call=False).defer("arguments"))
        if not of_messages:
            selected.append(Delivery.objects.filter(**of_deliveries).defer("payload"))
        for rows in selected:
            self._authorize_for(rows.model)
        now = clock.now()
        # Up to now, so that what dies again during the run is not retried again.
        died = {"status": MessageStatus.DEAD, "finished_at__lte": now}
        if options["since"] is not None:
            died["finished_at__gte"] = now - clock.duration(options["since"], "--since")
        for rows in selected:
            yield from _in_order_sent(rows.filter(**died))

    def _authorize_for(self, model: type[Message | Delivery]) -> None:
        self.authorize(f"retry_{model._meta.model_name}")


def _known_names(actor_type: str | None, channel: str | None) -> dict[str, str]:
    """A misspelt name would match nothing, unseen. A stored one may have its code elsewhere."""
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
    return {
        column: exact_id(options[name], f"--{name}")
        for name, column in filters.items()
        if options[name] is not None
    }


def _in_order_sent(rows: QuerySet[Any]) -> Iterator[Any]:
    ids = list(rows.order_by("pk").values_list("pk", flat=True))
    for start in range(0, len(ids), BATCH):
        yield from rows.filter(pk__in=ids[start : start + BATCH]).order_by("pk")


def _groups(rows: Iterable[Message | Delivery]) -> Iterator[Sequence[Message | Delivery]]:
    """What goes back together: one row, or the dead rows of one digest."""
    digests = set()
    for row in rows:
        if isinstance(row, Message) or row.digest_id is None:
            yield [row]
        elif row.digest_id not in digests:
            digests.add(row.digest_id)
            yield retried_with(row) or [row]


def _retry(row: Message | Delivery) -> bool:
    return retry_message(row) if isinstance(row, Message) else bool(retry_delivery(row.delivery_id))


def _describe(row: Message | Delivery) -> str:
    return (
        f"{row.request_id} {row}"
        if isinstance(row, Message)
        else f"{row.delivery_id} {row.channel}"
    )
