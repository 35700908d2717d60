"""Work that stores the text `MARK` in every column that an actor's data can reach."""

from functools import partial

from django_actors.testing import drain
from tests.forgetting.actors import Desk, Letter, letters
from tests.lifecycle.actors import turn
from tests.tasks.actors import echo

MARK = "zq-marker"
DESK = Desk.ref("d")


def write(text=MARK, **options):
    return letters.enqueue(recipient=text, payload=Letter(text=text), **options)


def send_all_kinds(self, text=MARK):
    write(text, reply_to=self.posted, idempotency_key=text)
    write(text, reply_to=partial(DESK.posted, about=text))
    write(f"bounce {text}", reply_to=DESK.posted)
    write(text, run_after="1000d", order_key=text, fairness_key=text)
    echo.enqueue(text)
    DESK.file.enqueue(text)
    DESK.file.using(idempotency_key=f"from {self.actor_id}").enqueue(text)
    DESK.file.using(idempotency_key=f"about {text}").enqueue(text)
    Desk.ref("other").file.using(reply_to=DESK.answered).enqueue(text)
    self.remind(self.rename, name=text, every="1000d")(text)


def live_a_life(person, text=MARK):
    person.rename.using(idempotency_key="k", reply_to=DESK.answered)(text)
    person.fail.using(reply_to=DESK.answered).enqueue(text)
    person.refuse.using(reply_to=DESK.answered).enqueue(text)
    turn(person, partial(send_all_kinds, text=text))
    drain()
