from dataclasses import dataclass
from functools import partial

from pydantic import BaseModel, SecretBytes, SecretStr

from django_actors import Actor, MessageReport, operation, outbox, query
from django_actors.outbox import ClaimedDelivery, DeliveryReport

#: What turns and sends were given, in this process.
seen = []


class Login(BaseModel):
    user: str
    password: SecretStr
    port: int = 22


@dataclass
class Grant:
    token: SecretBytes


@outbox.channel("secrets.login", max_attempts=1)
def log_in(delivery: ClaimedDelivery[Login]) -> Grant:
    seen.append(delivery.payload)
    return Grant(SecretBytes(delivery.payload.password.get_secret_value().encode()))


@outbox.channel("secrets.issue", max_attempts=1)
async def issue(delivery: ClaimedDelivery[str]) -> SecretStr:
    seen.append(delivery.payload)
    return SecretStr("issued")


class Safe(Actor):
    actor_type = "secrets.Safe"
    max_attempts = 1

    token: SecretStr | None = None
    logins: dict[str, list[Login]] = {}
    note: object = None
    count: int = 0

    @operation
    def put(self, token: SecretStr, count: int = 0) -> SecretStr:
        self.token, self.count = token, self.count + count
        return token

    @operation
    def add(self, login: Login) -> list[Login]:
        self.logins.setdefault(login.user, []).append(login)
        return self.logins[login.user]

    @operation
    def jot(self, note: object) -> object:
        self.note = note
        return note

    @operation
    def fail(self, token: SecretStr) -> None:
        raise RuntimeError(f"{token} {token!r} {self!r}")

    @operation
    def connect(self, login: Login) -> None:
        log_in.enqueue(payload=login, reply_to=partial(self.connected, bound=login.password))

    @operation
    def connected(self, report: DeliveryReport[Login, Grant], bound: SecretStr) -> None:
        seen.append((report.payload, report.result, bound))

    @operation
    def overheard(self, report: DeliveryReport) -> None:
        self.note = [report.payload, report.result]

    @operation
    def repeat(self, token: SecretStr) -> None:
        listener = partial(self.heard, bound=token)
        self.remind(self.put, every="1h", reply_to=listener)(token)

    @operation
    def heard(self, report: MessageReport, bound: SecretStr) -> None:
        seen.append((report.outcome.result, bound))

    @query(live=True)
    def get(self, logins: list[Login] | None = None) -> SecretStr | None:
        return self.token

    @query
    def given(self) -> list[str]:
        return sorted(self.logins["ann"][0].model_fields_set)


def echo(hint):
    """A new actor that takes, keeps and returns a value with this hint."""

    class Echo(Actor):
        held: list[hint] = []

        @operation
        def echo(self, value: hint) -> hint:
            self.held.append(value)
            return value

    return Echo.ref("e")
