"""The actor and the channel that the state machine plays with."""

from django_actors import Actor, operation, outbox
from django_actors.exceptions import NonRetryableError, Rejected
from tests.model.expected import MAX_ATTEMPTS

CHANNEL = "model.letters"


class Notebook(Actor):
    actor_type = "model.Notebook"

    lines: list[str] = []

    @operation
    def write(self, text: str) -> int:
        self.lines.append(text)
        return len(self.lines)

    @operation
    def post(self, text: str) -> int:
        outbox.enqueue(CHANNEL, payload=text, reply_to=self.heard)
        return self.write(text)

    @operation
    def refuse(self, text: str) -> int:
        self.post(text)
        raise Rejected("refused", "Neither the line nor the letter may stay.")

    @operation
    def fail(self, text: str) -> int:
        self.post(text)
        raise NonRetryableError("Neither the line nor the letter may stay.")

    @operation
    def heard(self, report: outbox.DeliveryReport) -> int:
        return self.write(f"{report.payload}: {report.status}")


@outbox.channel(CHANNEL, max_attempts=MAX_ATTEMPTS)
def send_letter(delivery):
    raise AssertionError("The state machine claims and acks by hand.")
