"""An actor that uses a little of everything, wherever the project keeps its tables."""

from datetime import timedelta

from django.db import transaction

from django_actors import Actor, MessageReport, operation, outbox, query
from django_actors.db import write_alias
from django_actors.exceptions import Rejected
from tests.testapp.models import Note

committed = []


class Diary(Actor):
    actor_type = "deployments.Diary"

    entries: list[str] = []

    @operation
    def write(self, entry: str) -> int:
        Note.objects.create(text=f"{self.actor_id} {entry}")
        transaction.on_commit(lambda: committed.append(entry), using=write_alias())
        self.entries.append(entry)
        return len(self.entries)

    @operation
    def regret(self, rejecting: bool) -> None:
        self.write("regretted")
        outbox.enqueue("echo", payload="regretted")
        raise Rejected("no", "No.") if rejecting else ValueError("no")

    @operation
    def post(self, digest_key: str | None) -> None:
        outbox.enqueue("echo", payload=1, digest_key=digest_key, reply_to=self.posted)

    @operation
    def posted(self, report: outbox.DeliveryReport) -> None:
        self.entries.append(f"delivery {report.status}")

    @operation
    def heard(self, report: MessageReport) -> None:
        self.entries.append(f"message {report.outcome.status}")

    @operation
    def plan(self, minutes: int) -> None:
        self.remind(self.write, after=timedelta(minutes=minutes))("reminded")

    @query
    def read(self) -> list[str]:
        return self.entries
