"""What a Django developer would write by hand, in operations a second."""

import time

from django.db import transaction

from benchmarks import tables
from benchmarks.app.models import Account
from benchmarks.stage import expect

ROWS = 100
WARM_UP = 10


class Timed:
    """Numbers to loop over. It times the loop's body for all but the first `warm_up` of them."""

    def __init__(self, count, warm_up=WARM_UP):
        self.count, self.warm_up = count, warm_up
        self.total = count + warm_up

    def __iter__(self):
        yield from range(self.warm_up)
        began = time.monotonic()
        yield from range(self.warm_up, self.total)
        self.rate = self.count / (time.monotonic() - began)


def open_accounts():
    """Their ids are negative, and so never those of new rows."""
    tables.empty([Account._meta.db_table])
    Account.objects.bulk_create(Account(pk=-n, state={"count": 0}) for n in range(1, ROWS + 1))


def update_account(n, new_rows=0):
    with transaction.atomic():
        account = Account.objects.select_for_update().get(pk=-1 - n % ROWS)
        account.state["count"] += 1
        account.save()
        for _ in range(new_rows):
            Account.objects.create(state={"count": 0})


def hand_written_update(stage, new_rows=0):
    open_accounts()
    numbers = Timed(stage.sized(50 if stage.is_distant else 250, least=20))
    for n in numbers:
        update_account(n, new_rows)
    expect("Updates", sum(a.state["count"] for a in Account.objects.all()), numbers.total)
    expect("Rows", Account.objects.count(), ROWS + new_rows * numbers.total)
    return numbers.rate


def hand_written_insert(stage):
    """With a row of the project's own."""
    return hand_written_update(stage, new_rows=1)


def hand_written_order(stage):
    """With a row of the project's own, and one that stands for its outbox."""
    return hand_written_update(stage, new_rows=2)


def create(stage):
    tables.empty([Account._meta.db_table])
    numbers = Timed(stage.sized(200 if stage.is_distant else 1000, least=20))
    for n in numbers:
        Account.objects.create(state={"n": n})
    expect("Created rows", Account.objects.count(), numbers.total)
    return numbers.rate


class Bracket:
    """Measures a yardstick between measurements, since a machine's speed drifts."""

    def __init__(self, stage, yardstick=hand_written_update):
        self._measure = lambda: yardstick(stage)
        self._last = self._measure()

    def close(self):
        """The mean of the yardstick just before and just after what has now been measured."""
        before, self._last = self._last, self._measure()
        return (before + self._last) / 2
