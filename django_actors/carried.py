"""Capture the values that travel with a message or a delivery, and restore them where it runs.

A *carrier* (see `carriers.py`) takes one value, such as the language or the tenant, from the code
that sends work to the worker that runs it. `capture` collects the values at the send, they are
stored in the work's row, and `restoring` puts them back around each attempt.

An *isolating* carrier's value says which tenant the work belongs to. Such work must never run
without that value, so a process that lacks the carrier leaves the work for another process.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from django_actors.carriers import Carrier
from django_actors.codec import dumps, encode_plain, loads, same
from django_actors.conf import KIB, settings
from django_actors.exceptions import PayloadTooLarge
from django_actors.telemetry import Work, telemetry
from django_actors.tenant_schemas import aliases_with_schemas, public_schema_name, schema_carrier

#: The most that all carried values of one message or delivery may take as JSON.
MAX_BYTES = 4 * KIB
#: The number of hex digits in the hash at the start of `isolated_by`.
HASH_LENGTH = 32

#: Carried values, by their carriers' names.
Values = Mapping[str, Any]


class Carried(NamedTuple):
    """The columns of a message or a delivery that hold what it carries, as text."""

    #: A JSON object with each carrier's value, by the carrier's name.
    carried: str | None = None
    #: A hash of the isolating values, and then their carriers' names in brackets: `9f...[tenant]`.
    #: SQL can compare it to find one tenant's rows, and read which carriers a row needs.
    isolated_by: str | None = None
    #: The sender's OpenTelemetry trace context, if telemetry is on.
    trace: str | None = None

    @classmethod
    def of(cls, row: Any) -> "Carried":
        """Return the columns of a `Message` or `Delivery` model instance."""
        return cls(row.carried and dumps(row.carried), row.isolated_by, row.trace)

    @property
    def values(self) -> Values:
        return loads(self.carried) if self.carried else {}


#: What work carries if no carrier has a value.
NOTHING = Carried()


def active_carriers() -> tuple[Carrier, ...]:
    """Return this process's carriers: those of the setting `CARRY`, and django-tenants' schema.

    The schema's carrier is first, so that the schema is set when a project's carrier is restored.
    """
    return (schema_carrier, *settings.CARRY) if aliases_with_schemas() else settings.CARRY


def capture() -> Carried:
    """Ask each carrier for its present value, and return the columns to store with new work."""
    if not (carriers := active_carriers()):
        return NOTHING
    values: dict[str, Any] = {}
    for carrier in carriers:
        if (value := carrier.capture()) is not None:
            place = f"Carrier {carrier.name!r}: value"
            values[carrier.name] = loads(encode_plain(value, place=place, limit=MAX_BYTES))
    if not values:
        return NOTHING
    text = dumps(values)
    if (size := len(text.encode())) > MAX_BYTES:
        largest = max(values, key=lambda name: len(dumps(values[name])))
        raise PayloadTooLarge(
            f"Carrier {largest!r}: value, with the others, takes {size} bytes; "
            f"the limit is {MAX_BYTES}."
        )
    names = sorted(c.name for c in carriers if _names_a_tenant(c, values.get(c.name)))
    if not names:
        return Carried(text)
    canonical = json.dumps({name: values[name] for name in names}, sort_keys=True)
    digest = hashlib.sha256(canonical.encode()).hexdigest()[:HASH_LENGTH]
    return Carried(text, digest + "".join(f"[{name}]" for name in names))


def _names_a_tenant(carrier: Carrier, value: Any) -> bool:
    """Whether the value isolates the work. The public schema of django-tenants does not."""
    is_public = carrier is schema_carrier and value == public_schema_name()
    return carrier.isolates and value is not None and not is_public


def isolating_names(isolated_by: str | None) -> list[str]:
    """Return the names of the carriers that an `isolated_by` column lists."""
    return re.findall(r"\[(.+?)\]", isolated_by) if isolated_by else []


def missing_carrier_reason(isolated_by: str | None) -> str | None:
    """Return why this process cannot run work with this `isolated_by`, or None if it can.

    The reason is a phrase for an error or a log, and names the isolating carrier that is missing.
    """
    for name in isolating_names(isolated_by):
        if all(carrier.name != name for carrier in active_carriers()):
            if name == schema_carrier.name:
                return "no database uses django-tenants' backend, which a tenant's work needs"
            return f'DJANGO_ACTORS["CARRY"] lacks the isolating carrier {name!r}'
    return None


def common_values(all_values: Sequence[Values]) -> Values:
    """Return the values that are equal in all the deliveries of a digest, which are sent as one."""
    first, *others = all_values
    return {n: v for n, v in first.items() if all(same(v, other.get(n)) for other in others)}


def restoring(values: Values) -> AbstractContextManager[object]:
    """Return a context manager that has each carrier restore its value from `values`."""
    carriers = active_carriers()
    return _restoring(carriers, values) if carriers else nullcontext()


@contextmanager
def _restoring(carriers: Iterable[Carrier], values: Values) -> Iterator[None]:
    failure = None
    with ExitStack() as stack:
        for carrier in carriers:
            manager = carrier.restore(values.get(carrier.name))
            if not isinstance(given := manager, AbstractContextManager):
                raise TypeError(
                    f"Carrier {carrier.name!r}: restore() gave {type(given).__name__}, "
                    "expected a context manager."
                )
            stack.enter_context(manager)
        try:
            yield
        except BaseException as error:
            failure = error
            raise
    if failure is not None:
        # A carrier's context manager suppressed the exception. Failed work must not count as done.
        raise failure


_CARRYING_NOTHING = nullcontext(NOTHING)


def sending(work: Work) -> AbstractContextManager[Carried]:
    """Return the context manager to put around the send of a message or a delivery.

    It yields the `Carried` to store with the work, and with telemetry it opens the send's span.
    `work` names the operation or the channel for that span.
    """
    # A generator's context manager is slow, so a project that uses neither feature gets none.
    return (
        _capturing_and_tracing(work)
        if active_carriers() or settings.TELEMETRY
        else _CARRYING_NOTHING
    )


@contextmanager
def _capturing_and_tracing(work: Work) -> Iterator[Carried]:
    carried = capture()
    with telemetry().sending(work) as trace:
        yield carried._replace(trace=trace)
