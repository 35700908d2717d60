"""django-actors and its peers, behind one interface so that all are timed by the same code."""

from abc import ABC, abstractmethod

from benchmarks.tables import empty, sql

#: For the peers that learn of work only by polling. Their default is one second.
POLL_SECONDS = 0.01


class Contender(ABC):
    """Every handler stamps its item's number.

    `actors` is None for work that has no order, and `keys` for work that has no key.
    """

    name: str
    package = None
    tables: list[str]
    #: The rows in which it has a counterpart, and how many items it runs in each.
    items: dict[str, int]

    def __init__(self, stage):
        self.stage = stage

    def count(self, rows):
        return sql(f"SELECT count(*) FROM {rows}")[0][0]

    def install(self):  # noqa: B027
        """Create the tables that `migrate` has not."""

    def empty(self):
        empty(self.tables)

    @abstractmethod
    def worker(self, actors):
        """A context manager that gives one running worker process."""

    @abstractmethod
    def fill(self, count, actors):
        """Store items 0 to `count` - 1, item n in order behind item n - `actors`."""

    @abstractmethod
    def enqueue_each(self, numbers, keys=None):
        """Enqueue and commit one at a time."""

    def call_each(self, numbers, keys=None):
        """Run each to its end, one at a time, and check the work."""
        raise NotImplementedError

    def start_chains(self, steps, actors):
        """Store a chain for each actor. Step n is followed by step n + `actors`, or by the end."""
        raise NotImplementedError

    def check_chains(self, steps, actors):
        """Raise `WrongResult` unless the database holds every step as done."""
        raise NotImplementedError

    @abstractmethod
    def waiting(self):
        """How many items the database holds as not yet finished."""

    def unfinished(self):
        return self.waiting() > 0

    @abstractmethod
    def check(self, count, actors):
        """Raise `WrongResult` unless the database holds all of them as done."""
