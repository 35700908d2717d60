"""An actor that keeps every report in its state."""

from dataclasses import dataclass
from uuid import UUID, uuid4

from benchmarks import stamps
from django_actors import Actor, operation


@dataclass
class Report:
    delivery_id: UUID
    status: str
    number: int
    error: str | None = None


class Collector(Actor):
    reports: list[Report] = []

    @operation
    def fill(self, count: int) -> None:
        self.reports = [Report(uuid4(), "success", -1) for _ in range(count)]

    @operation
    def keep(self, n: int) -> None:
        stamps.mark(n)
        self.reports.append(Report(uuid4(), "success", n))
