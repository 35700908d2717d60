"""The views, the async twins and the lookups, each against the same work by hand.

Every function that is timed takes a number, and returns whether its work was done.
"""

import json
from functools import partial
from types import SimpleNamespace
from uuid import uuid4

from asgiref.sync import sync_to_async
from django.db import transaction
from django.http import JsonResponse
from django.test import RequestFactory, override_settings

from benchmarks import by_hand, tables
from benchmarks.app.interfaces import LARGE, SMALL, Order
from benchmarks.app.models import Account
from benchmarks.catalogue import INTERFACES_SETTINGS
from benchmarks.parts.workers import team
from benchmarks.stage import expect
from benchmarks.yardsticks import WARM_UP
from django_actors import afind_by, find_by, outbox
from django_actors.http import LookupView, OperationView
from django_actors.models import Delivery, Message

#: How many actors, and how many hand-written rows, the work goes to. The warm-up meets each.
ORDERS = WARM_UP
_USER = SimpleNamespace(pk=1, is_authenticated=True)


class _Orders:
    """Actors that have each had one keyed call, and hand-written rows with the same content."""

    def __init__(self, lines):
        self.lines = lines
        self.messages = [self.replace(n, f"first {n}").enqueue(lines) for n in range(ORDERS)]
        for message in self.messages:
            message.wait()
        state = {"count": 1, "lines": lines}
        self.ids = [Account.objects.create(state=state).pk for _ in range(ORDERS)]

    def ref(self, n):
        return Order.ref(f"a{n % ORDERS}")

    def replace(self, n, key=None):
        return self.ref(n).replace.using(idempotency_key=key or uuid4())

    def update_by_hand(self, n, lines=None):
        with transaction.atomic():
            account = Account.objects.select_for_update().get(pk=self.ids[n % ORDERS])
            account.state = {"count": account.state["count"] + 1, "lines": lines or self.lines}
            account.save()
        return account.state["count"]

    def create_by_hand(self, n, lines=None):
        return Account.objects.create(state={"lines": lines or self.lines}).pk

    def queue_by_hand(self, n):
        """Store a request in one commit, and carry it out in another."""
        return self.create_by_hand(n) and self.update_by_hand(n)

    def get_by_hand(self, n):
        return Account.objects.get(pk=self.ids[n % ORDERS]).state["count"]


def _compare_all(stage, comparisons):
    """Return a figure for each size, and each (work, ours, by hand) that `comparisons` yields."""
    figures = []
    for size, full_count in (SMALL, 150), (LARGE, 20):
        count = stage.sized(full_count, least=10)
        tables.empty([Account._meta.db_table])
        # Deleting, unlike truncating, does not wait for a running worker's locks.
        for n in range(ORDERS):
            Order.ref(f"a{n}").destroy()
        for work, *functions in comparisons(_Orders(size.lines)):
            rates = [partial(by_hand.rate, each, count, WARM_UP) for each in functions]
            figures.append(by_hand.compare(stage, f"{work}, {size.name}", count, *rates))
    return sorted(figures, key=lambda figure: figure.work)


def _views(orders):
    requests, body = RequestFactory(), json.dumps({"lines": orders.lines}).encode()
    operation_view = OperationView.as_view(operation=Order.replace, lookup_url_name="message")
    lookup_view = LookupView.as_view()

    def post(**headers):
        headers["Idempotency-Key"] = str(uuid4())
        return logged_in(requests.post("/", body, "application/json", headers=headers))

    def logged_in(request):
        request.user = _USER
        return request

    def call(n):
        return operation_view(post(), actor_id=f"a{n % ORDERS}").status_code == 200

    def enqueue(n):
        return operation_view(post(Prefer="respond-async"), actor_id="later").status_code == 202

    def look_up(n):
        request_id = str(orders.messages[n % ORDERS].request_id)
        return lookup_view(logged_in(requests.get("/")), request_id=request_id).status_code == 200

    def write_by_hand(write, n):
        return JsonResponse({"result": write(n, json.loads(post().body)["lines"])})

    def update_view(n):
        return write_by_hand(orders.update_by_hand, n).status_code == 200

    def create_view(n):
        return write_by_hand(orders.create_by_hand, n).status_code == 200

    def get_view(n):
        logged_in(requests.get("/"))
        return JsonResponse({"result": orders.get_by_hand(n)}).status_code == 200

    yield "`OperationView`", call, update_view
    yield "`OperationView` with `respond-async`", enqueue, create_view
    yield "`LookupView`", look_up, get_view


def _expect_stored(stage, figures, work, rows):
    """Check that each enqueue of the figures for `work` has left one of the `rows`."""
    counts = [each.items + WARM_UP for each in figures if each.work.startswith(work)]
    expect(f"Rows stored by {work}", rows.count(), stage.repeats * sum(counts))


def views(stage):
    tables.empty(tables.OURS)
    with override_settings(ROOT_URLCONF="benchmarks.app.lookup_urls"):
        figures = _compare_all(stage, _views)
    _expect_stored(stage, figures, "`OperationView` with", Message.objects.filter(actor_id="later"))
    return figures


def _twins(orders):
    async def acall(n):
        return await orders.replace(n).acall(orders.lines) > 1

    async def aenqueue(n):
        handle = Order.ref("later").replace.using(idempotency_key=uuid4())
        return await handle.aenqueue(orders.lines)

    async def deliver(n):
        return await outbox.aenqueue("nothing", payload={"lines": orders.lines})

    async def afind(n):
        return await afind_by(request_id=orders.messages[n % ORDERS].request_id)

    yield "`acall`", acall, sync_to_async(orders.update_by_hand)
    yield "`aenqueue`", aenqueue, sync_to_async(orders.create_by_hand)
    yield "`outbox.aenqueue`", deliver, sync_to_async(orders.create_by_hand)
    yield "`afind_by`", afind, sync_to_async(orders.get_by_hand)


def twins(stage):
    tables.empty(tables.OURS)
    figures = _compare_all(stage, _twins)
    _expect_stored(stage, figures, "`aenqueue`", Message.objects.filter(actor_id="later"))
    _expect_stored(stage, figures, "`outbox.aenqueue`", Delivery.objects)
    return figures


def _lookups(orders):
    def by_id(n):
        return find_by(request_id=orders.messages[n % ORDERS].request_id)

    def by_key(n):
        return orders.ref(n).find_by(idempotency_key=f"first {n % ORDERS}")

    def outcome(n):
        return orders.messages[n % ORDERS].outcome().result == 1

    def snapshot(n):
        return orders.ref(n).snapshot().count == 1

    yield "`find_by` a request id", by_id, orders.get_by_hand
    yield "`find_by` a key", by_key, orders.get_by_hand
    yield "`outcome`", outcome, orders.get_by_hand
    yield "`snapshot`", snapshot, orders.get_by_hand


def lookups(stage):
    tables.empty(tables.OURS)
    return _compare_all(stage, _lookups)


def _waits(where, orders):
    def wait(n):
        return orders.replace(n).enqueue(orders.lines).wait() > 1

    async def await_(n):
        message = await orders.replace(n).aenqueue(orders.lines)
        return await message.await_() > 1

    yield f"`enqueue` and `wait`, {where}", wait, orders.queue_by_hand
    yield f"`aenqueue` and `await_`, {where}", await_, sync_to_async(orders.queue_by_hand)


def waits(stage):
    tables.empty(tables.OURS)
    alone = _compare_all(stage, partial(_waits, "with no worker"))
    with team(stage, 1, settings=INTERFACES_SETTINGS):
        return alone + _compare_all(stage, partial(_waits, "beside a worker"))
