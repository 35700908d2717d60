"""The rows behind each figure of a status. Whatever counts or lists them reads them from here."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from django_actors.db.database import Database
from django_actors.db.ranges import Range
from django_actors.db.statements import Rows, Statement, adapt, id_list
from django_actors.db.tables import DELIVERY, MESSAGE
from django_actors.deliveries.store import positions
from django_actors.deliveries.store.queues import UNFINISHED, DeliveryQueue, Due
from django_actors.mailbox.store import counts

#: The statuses of work that ended, and did not die.
DONE = {MESSAGE: ("completed", "rejected"), DELIVERY: ("success", "suppressed")}


@dataclass(frozen=True, slots=True)
class Stretch:
    """The rows of a range that pass a test. A limit counts those that fail it too."""

    rows: Range
    test: str = ""

    @property
    def _passed(self) -> str:
        return f"CASE WHEN {self.test} THEN 1 ELSE 0 END" if self.test else "1"

    def first(self, db: Database, columns: str, limit: int) -> Rows:
        """A last column says whether the row passed."""
        rows = self.rows
        source = f"{rows.table} WHERE {rows.where} ORDER BY {rows.order} {db.first_rows(limit)}"
        return db.rows(
            f"SELECT {columns}, {self._passed} FROM {source}", [*map(adapt, rows.params)]
        )

    def over_first(self, aggregate: str, column: str, cap: int) -> Statement:
        rows, params = self.rows.select(f"{column}, {self._passed} AS passed", cap)
        return f"SELECT {aggregate}({column}) FROM ({rows}) capped WHERE passed = 1", params

    def count(self, cap: int) -> Statement:
        return self.over_first("COUNT", "id", cap) if self.test else self.rows.count(cap)


Stages = dict[str, list[Stretch]]


def of_actor_type(name: str, now: datetime) -> Stages:
    pending, scheduled = counts.messages("pending", name), counts.messages("scheduled", name)
    return {
        "backlog": [Stretch(pending), Stretch(scheduled.narrowed("queued_at <= %s", now))],
        "not_due": [Stretch(scheduled.narrowed("queued_at > %s", now))],
        "retrying": [Stretch(pending, "error IS NOT NULL")],
        "unfinished": [Stretch(pending), Stretch(scheduled)],
    }


def of_channel(name: str, due: Due) -> Stages:
    lanes = DeliveryQueue(name, False), DeliveryQueue(name, True)
    backlog = [due.due(lane, status) for lane in lanes for status in UNFINISHED]
    later, claimed = ([due.not_yet(lane, status) for lane in lanes] for status in UNFINISHED)
    return {
        "backlog": [*map(Stretch, backlog)],
        "not_due": [*map(Stretch, later)],
        "claimed": [*map(Stretch, claimed)],
        # A snooze spends no attempt, and a send that takes its worker down is never acked.
        "retrying": [
            Stretch(rows, "attempts > 0 OR lost_claims > 0") for rows in backlog + later + claimed
        ],
        "put_off": [Stretch(rows, "attempts > 0 OR attempted_at IS NOT NULL") for rows in later],
        "held": [Stretch(positions.rows(due.db, lanes[0], positions.HELD, positions.HELD))],
    }


def among(db: Database, table: str, ids: Sequence[int], stretches: Sequence[Stretch]) -> set[int]:
    """Those that are in a stretch. It asks outside the WHERE, so that only these rows are read."""
    if not (ids and stretches):
        return set()
    cases = " ".join(f"WHEN {s.rows.where} AND ({s.test or '1 = 1'}) THEN 1" for s in stretches)
    params = [adapt(value) for stretch in stretches for value in stretch.rows.params]
    sql = f"SELECT id, CASE {cases} END FROM {table} WHERE id IN ({id_list(ids)})"
    return {id_ for id_, passed in db.rows(sql, params) if passed}
