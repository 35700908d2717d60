"""The chapters of `manage.py demo`. Each claim compares what was read back with what is said."""

import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from threading import Barrier

from django.contrib.auth.models import User
from django.core.files.storage import storages
from django.core.management.base import CommandError
from django.db import connection
from django.http import Http404, HttpRequest
from django.utils import timezone
from django.utils.crypto import get_random_string

from demo.narrator import Narrator
from demo.opening import MANAGE, ORGANISER, PRICE, user_called
from django_actors import SYSTEM, Ref, find_by
from django_actors.exceptions import ActorError, Rejected
from django_actors.models import Delivery
from payments.models import Charge
from payments.provider import DECLINED_CARD, GOOD_CARD
from shop import tickets, views
from shop.actors import HOLD_TIME, Show
from shop.models import Order

KEY = "checkout-1"


class Story:
    def __init__(self, narrator: Narrator) -> None:
        self.say = narrator
        self.buyers = [user_called(f"buyer{number}") for number in (1, 2, 3, 4)]

    def tell(self) -> None:
        self.open("The Evening Concert", HOLD_TIME)
        winner, runner_up = self.racing_buyers()
        order = self.lost_reply(winner)
        self.stranger(winner)
        self.receipt(order)
        self.ticket(order, runner_up)
        self.declined_card(runner_up)
        self.pruned_key(winner)
        self.hold_runs_out(winner, runner_up)

    def open(self, title: str, hold_time: timedelta) -> None:
        self.show_id = f"demo-{get_random_string(8)}"
        self.show(SYSTEM).open(title, ORGANISER, ["A1", "A2", "A3"], PRICE, hold_time)

    def racing_buyers(self) -> tuple[User, User]:
        self.say.chapter("Four buyers want the same seat")
        self.say.action("Four threads ask for A1 at the same moment.")
        start = Barrier(len(self.buyers))

        def ask(buyer: User) -> str:
            start.wait()
            try:
                return _answer(lambda: self.show(buyer).hold(buyer.pk, "A1").status)
            finally:
                connection.close()

        with ThreadPoolExecutor(len(self.buyers)) as pool:
            answers = dict(zip(self.buyers, pool.map(ask, self.buyers), strict=True))
        self.say.quote("\n".join(f"{buyer}: {answer}" for buyer, answer in answers.items()))
        winner, runner_up, *_ = sorted(answers, key=lambda buyer: answers[buyer] != "held")
        self.say.claim(
            f"{winner} holds A1, and the other three see it taken.",
            found=[self.status(buyer, "A1") for buyer in self.buyers],
            expected=["held" if buyer == winner else "taken" for buyer in self.buyers],
        )
        return winner, runner_up

    def lost_reply(self, buyer: User) -> Order:
        self.say.chapter("A reply is lost")
        self.say.action(f"{buyer} checks out with the key {KEY!r}, and the reply is thrown away.")
        self.checkout(buyer)
        order = Order.objects.get(show=self.show_id)
        message = self.show(buyer).find_by(idempotency_key=KEY)
        outcome = message.outcome() if message else None
        self.say.claim(
            f"The key alone finds the checkout again: completed, as {order}.",
            found=outcome and (outcome.status, outcome.result),
            expected=("completed", order.pk),
        )
        self.say.action(f"{buyer} presses Pay again, twice.")
        answers = [self.checkout(buyer), self.checkout(buyer)]
        self.say.claim(
            f"Both answers are {order}, and there is no other.",
            found=(answers, Order.objects.filter(show=self.show_id).count()),
            expected=([order.pk, order.pk], 1),
        )
        return order

    def stranger(self, buyer: User) -> None:
        self.say.chapter("A stranger finds nothing")
        stranger, message = user_called("stranger"), self.show(buyer).find_by(idempotency_key=KEY)
        assert message is not None
        self.say.action(f"A stranger has learnt {buyer}'s key, and the request id too.")
        self.say.claim(
            "Both lookups give None, just as a key that was never used does.",
            found=[
                self.show(stranger).find_by(idempotency_key=KEY),
                find_by(request_id=message.request_id, authorization_context=stranger),
                self.show(stranger).find_by(idempotency_key="never-used"),
            ],
            expected=[None, None, None],
        )
        self.say.claim(
            f"Checking out in {buyer}'s name is refused: Unauthorized.",
            found=_answer(lambda: self.show(stranger).checkout(buyer.pk, "A1", GOOD_CARD)),
            expected="Unauthorized",
        )

    def receipt(self, order: Order) -> None:
        self.say.chapter("A worker charges the card and mails the receipt")
        self.say.claim("The provider has heard nothing yet.", found=self.charges(), expected=[])
        mailed = self.manage("actors_worker", "--burst")
        self.say.claim(
            f"Three presses of Pay made one charge of {PRICE} EUR, and A1 is sold.",
            found=(self.charges(), self.status(order.buyer, "A1")),
            expected=([(PRICE, True)], "sold"),
        )
        mails = Delivery.objects.filter(channel="email")
        receipt = mails.filter(recipient=order.email).latest("pk")
        subject, body = receipt.payload["subject"], receipt.payload["body"]
        self.say.claim(
            "The receipt was delivered, to Django's console mail backend:",
            found=(receipt.status, f"for {order}." in body, mailed.count(body)),
            expected=("success", True, 1),
        )
        self.say.quote(f"To: {receipt.recipient}\nSubject: {subject}\n\n{body}")
        sale = mails.get(digest_key=self.show_id)
        self.say.claim(
            f"The sale waits for the organiser's digest, due at "
            f"{timezone.localtime(sale.next_attempt_at):%H:%M %Z}.",
            found=(sale.recipient, sale.status),
            expected=(ORGANISER, "pending"),
        )

    def ticket(self, order: Order, other: User) -> None:
        self.say.chapter("A task has drawn the ticket")
        task = Delivery.objects.filter(channel="task:tickets").latest("pk")
        self.say.claim(
            f"{task.recipient} ran, and told the show that the ticket is ready.",
            found=(task.status, self.show(order.buyer).overview(order.buyer.pk).orders[0].ticket),
            expected=("success", "ready"),
        )
        # A worker process is named HOST:PID:RANDOM.
        worker, child = int(str(task.attempted_by).split(":")[1]), task.result["process"]
        self.say.claim(
            f"The worker, process {worker}, left the drawing to its child, process {child}.",
            found=child != worker,
            expected=True,
        )
        self.say.quote(storages["tickets"].path(tickets.file_name(order)))
        self.say.claim(
            f"The receipt's link gives it to {order.buyer}, and {other} finds nothing there.",
            found=[_status_of_ticket(order, user) for user in (order.buyer, other)],
            expected=[200, 404],
        )

    def declined_card(self, buyer: User) -> None:
        self.say.chapter("A card is declined")
        self.say.action(f"{buyer} settles for A2, and pays with a bad card.")
        self.show(buyer).hold(buyer.pk, "A2")
        order_id = self.show(buyer).checkout(buyer.pk, "A2", DECLINED_CARD)
        self.manage("actors_worker", "--burst")
        self.say.claim(
            f"The order is unpaid, and {buyer} still holds A2 to try another card.",
            found=(Order.objects.get(pk=order_id).status, self.status(buyer, "A2")),
            expected=("unpaid", "held"),
        )

    def pruned_key(self, buyer: User) -> None:
        self.say.chapter("Old outcomes are pruned")
        before = self.charges()
        self.manage("actors_prune", "--older-than", "0s")
        self.say.claim(
            f"{buyer} looks up {KEY!r} and gets MessagePruned: it did happen.",
            found=_answer(lambda: self.show(buyer).find_by(idempotency_key=KEY)),
            expected="MessagePruned",
        )
        self.say.claim(
            "The stranger still gets None.",
            found=self.show(user_called("stranger")).find_by(idempotency_key=KEY),
            expected=None,
        )
        self.say.claim(
            "Sending the key again gets MessagePruned too, and queues no charge.",
            found=(
                _answer(lambda: self.checkout(buyer)),
                self.charges(),
                Delivery.objects.filter(channel="charge", status="pending").count(),
            ),
            expected=("MessagePruned", before, 0),
        )

    def hold_runs_out(self, slow: User, patient: User) -> None:
        self.say.chapter("A hold runs out")
        hold_time = timedelta(seconds=1)
        self.open("The Matinee", hold_time)
        self.say.action("To spare you ten minutes, a second show holds its seats for one second.")
        self.show(slow).hold(slow.pk, "A1")
        self.say.claim(
            f"{slow} holds A1, so {patient} is turned away.",
            found=_answer(lambda: self.show(patient).hold(patient.pk, "A1")),
            expected="seat_taken",
        )
        time.sleep(hold_time.total_seconds())
        self.manage("actors_worker", "--burst")
        self.say.claim("A reminder has freed A1.", found=self.status(slow, "A1"), expected="free")
        self.show(patient).hold(patient.pk, "A1")
        self.say.claim(
            f"{patient} holds it now, and {slow}'s checkout comes too late.",
            found=(self.status(patient, "A1"), _answer(lambda: self.checkout(slow))),
            expected=("held", "not_held"),
        )

    def show(self, context: object) -> Ref[Show]:
        return Show.ref(self.show_id, authorization_context=context)

    def status(self, buyer: User, seat: str) -> str:
        return self.show(buyer).seat_map(buyer.pk)[seat].status

    def checkout(self, buyer: User) -> int:
        return self.show(buyer).checkout.using(idempotency_key=KEY)(buyer.pk, "A1", GOOD_CARD)

    def charges(self) -> list[tuple[Decimal, bool]]:
        orders = [str(order) for order in Order.objects.filter(show=self.show_id)]
        charges = Charge.objects.filter(reference__in=orders).order_by("pk")
        return list(charges.values_list("amount", "paid"))

    def manage(self, *arguments: str) -> str:
        """Run a command in a process of its own, as in production, and give its output."""
        self.say.action(f"$ manage.py {' '.join(arguments)}")
        done = subprocess.run([*MANAGE, *arguments], capture_output=True, text=True, check=False)
        if done.returncode:
            raise CommandError(f"{arguments[0]} failed:\n{done.stderr}")
        return done.stdout


def _status_of_ticket(order: Order, user: User) -> int:
    """The HTTP status that a user gets for an order's ticket."""
    request = HttpRequest()
    request.user = user
    try:
        return views.ticket(request, order.pk).status_code
    except Http404:
        return 404


def _answer(call: Callable[[], object]) -> str:
    """What a caller gets: the result, a rejection's code, or the name of a refusal."""
    try:
        return str(call())
    except Rejected as rejection:
        return rejection.code
    except ActorError as error:
        return type(error).__name__
