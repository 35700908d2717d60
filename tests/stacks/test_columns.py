"""A project's queries and dumps treat the library's columns as they do Django's own."""

import json
from datetime import UTC, date, datetime, time, timedelta

import pytest
import time_machine
from django.core.management import call_command
from django.db.models import (
    Count,
    DateTimeField,
    Exists,
    ExpressionWrapper,
    F,
    Max,
    OuterRef,
    Q,
    Subquery,
    Value,
    functions,
    lookups,
)
from django.db.models.fields.json import KT
from django.utils import timezone

from django_actors import outbox
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.testapp.actors import Cart, Journal
from tests.testapp.models import Twin

pytestmark = pytest.mark.django_db
with_zones = pytest.mark.databases("sqlite", "postgres")
on_servers = pytest.mark.databases("postgres", "mariadb", "mysql")

PAYLOADS = [
    {"a": 1, "b": {"c": [1, "é"]}, "s": "Tea"},
    {"a": 2, "s": "tea", "n": None},
    {"a": True},
    [1, 2],
    "text",
    7,
]
MOMENTS = [
    datetime(2030, 12, 31, 16, 30, tzinfo=UTC),
    datetime(2031, 1, 1, 3, 0, 5, tzinfo=UTC),
    datetime(2031, 3, 31, 23, 59, tzinfo=UTC),
]
FILTERS = [
    *({"": payload} for payload in PAYLOADS),
    {"has_key": "b"},
    {"has_keys": ["a", "s"]},
    {"has_any_keys": ["b", "n"]},
    pytest.param({"contains": {"s": "tea"}}, marks=on_servers),
    pytest.param({"contains": [2]}, marks=on_servers),
    pytest.param({"contained_by": {"a": True, "z": 1}}, marks=on_servers),
    {"icontains": "TEA"},
    {"isnull": False},
    {"a": 1},
    {"a": True},
    {"a__gt": 1},
    {"a__in": [2, 3]},
    {"s": "tea"},
    {"s__iexact": "TEA"},
    {"s__startswith": "Te"},
    {"s__regex": "^T"},
    {"n": None},
    {"n__isnull": True},
    {"b__c__1": "é"},
    {"b__has_key": "c"},
    pytest.param({"b__c__contains": [1]}, marks=on_servers),
    {"0": 1},
]


def both(question):
    return [list(question(model.objects.order_by("pk"))) for model in (Delivery, Twin)]


def add(payload):
    outbox.enqueue("echo", payload=payload)
    Twin.objects.create(payload=payload, created_at=timezone.now())


@pytest.mark.parametrize("given", FILTERS, ids=json.dumps)
def test_a_json_lookup_finds_the_same_rows(given):
    [(lookup, value)] = given.items()
    for payload in PAYLOADS:
        add(payload)
    condition = Q((f"payload__{lookup}".removesuffix("__"), value))

    for asked in condition, ~condition:
        ours, theirs = both(lambda rows, q=asked: rows.filter(q).values_list("payload"))
        assert ours == theirs
    assert Twin.objects.filter(condition).exists()


def test_keys_can_be_selected_sorted_and_grouped():
    for payload in PAYLOADS:
        add(payload)
    for question in (
        lambda rows: rows.values_list("payload__a", "payload__b", "payload__s"),
        lambda rows: rows.annotate(text=KT("payload__b__c__1")).values_list("text"),
        lambda rows: rows.order_by("-payload__s", "pk").values_list("payload"),
        lambda rows: rows.values("payload__a").annotate(n=Count("pk")).order_by("payload__a"),
    ):
        ours, theirs = both(question)
        assert ours == theirs


def test_json_passes_through_subqueries_and_functions():
    for payload in PAYLOADS[:3]:
        add(payload)

    def own(rows, name="payload"):
        return Subquery(rows.model.objects.filter(pk=OuterRef("pk")).values(name)[:1])

    for question in (
        lambda rows: rows.values_list(own(rows), own(rows, "payload__s")),
        lambda rows: rows.values_list(functions.Coalesce("payload__s", "payload__a")),
        lambda rows: rows.annotate(x=own(rows)).filter(x__a=2).values_list("payload"),
        lambda rows: rows.annotate(x=own(rows)).filter(x__b__c__0=1).values_list("payload"),
        lambda rows: rows[:2].aggregate(n=Count("payload__s")).values(),
    ):
        ours, theirs = both(question)
        assert ours == theirs != []
    rows = Delivery.objects.all()
    assert rows.filter(payload__in=PAYLOADS[1:]).count() == 2
    assert rows.filter(payload=own(rows), payload__in=rows.values("payload")).count() == 3


def test_state_and_arguments_have_the_same_lookups():
    Cart.ref("c").add("tea")
    assert Instance.objects.get(state__has_key="items", state__items__has_key="tea").actor_id == "c"
    assert Message.objects.filter(arguments={"sku": "tea", "quantity": 1}).exists()


def wrapped(expression):
    return ExpressionWrapper(expression, output_field=DateTimeField())


def calendar_questions():
    parts = [
        "year",
        "iso_year",
        "quarter",
        "month",
        "week",
        "day",
        "week_day",
        "hour",
        "minute",
        "second",
        "date",
        "time",
    ]
    truncations = [functions.Trunc("created_at", kind) for kind in ("year", "week", "day", "hour")]
    now = functions.Now()
    return [
        lambda rows: rows.values_list(*(f"created_at__{part}" for part in parts)),
        lambda rows: rows.values_list(*truncations, functions.TruncDate("created_at")),
        lambda rows: rows.datetimes("created_at", "day"),
        lambda rows: rows.values_list(functions.TruncDate(functions.Coalesce("created_at", now))),
        lambda rows: rows.values_list(functions.ExtractHour(F("created_at") + timedelta(hours=1))),
        lambda rows: rows.values_list(functions.ExtractHour(functions.TruncHour("created_at"))),
        lambda rows: rows.aggregate(day=Max(functions.TruncDay("created_at"))).values(),
        lambda rows: rows.values_list(functions.ExtractHour(wrapped(F("created_at") + HOUR))),
        lambda rows: rows.dates("created_at", "month"),
        lambda rows: rows.aggregate(day=functions.TruncDay(Max("created_at"))).values(),
        *(
            lambda rows, condition=condition: rows.filter(**condition).values_list("payload")
            for condition in (
                {"created_at__date": date(2031, 1, 1)},
                {"created_at__year": 2031},
                {"created_at__year__lt": 2031},
                {"created_at__hour__gte": 12},
                {"created_at__time__gt": time(12)},
            )
        ),
    ]


def assert_the_same_calendar():
    for number, moment in enumerate(MOMENTS):
        with time_machine.travel(moment.timestamp(), tick=False):
            add(number)
    for question in calendar_questions():
        ours, theirs = both(question)
        assert ours == theirs


# MySQL knows other zones only if their tables have been loaded.
@pytest.mark.parametrize(
    "zone", ["UTC", *(pytest.param(z, marks=with_zones) for z in ("Asia/Tokyo", "America/Lima"))]
)
def test_dates_and_hours_are_those_of_the_current_time_zone(settings, zone):
    settings.TIME_ZONE = zone
    assert_the_same_calendar()


@with_zones
def test_without_use_tz_they_are_local(settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    assert_the_same_calendar()


HOUR = timedelta(hours=1)


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "America/Lima"])
@pytest.mark.parametrize("use_tz", [True, False])
def test_times_compare_with_the_databases_clock(settings, use_tz, zone):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, zone
    with time_machine.travel(datetime.now(UTC).timestamp() - 600):
        outbox.enqueue("echo")
    now, rows = functions.Now(), Delivery.objects.alias(age=functions.Now() - F("created_at"))
    for condition in (
        Q(created_at__lte=now),
        Q(created_at__gt=now - HOUR),
        Q(created_at__range=(timezone.now() - HOUR, now)),
        Q(created_at__lt=functions.Coalesce("finished_at", now)),
        Q(created_at__gte=Value(timezone.now() - HOUR)),
        Q(age__range=(timedelta(0), HOUR)),
        Q(created_at__gt=wrapped(now - HOUR), created_at__lte=wrapped(now - HOUR / 12)),
        lookups.LessThanOrEqual(F("created_at"), now),
        lookups.LessThan(now - HOUR, F("created_at")),
        lookups.GreaterThan(wrapped(F("created_at") + HOUR), now),
        lookups.LessThan(wrapped(F("created_at") + HOUR), now + HOUR),
    ):
        assert (rows.filter(condition).count(), rows.exclude(condition).count()) == (1, 0)


@with_zones
# At any time, one of these zones has another date than UTC has.
@pytest.mark.parametrize("zone", ["Etc/GMT-14", "Etc/GMT+12"])
@pytest.mark.parametrize("use_tz", [True, False])
def test_dates_and_hours_compare_with_those_of_the_databases_clock(settings, use_tz, zone):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, zone
    outbox.enqueue("echo")
    # Two bounds, since the hour or the day may end during the test.
    earlier, now = functions.Now() - HOUR / 60, functions.Now()
    for condition in (
        Q(created_at__date=functions.TruncDate(now))
        | Q(created_at__date=functions.TruncDate(earlier)),
        Q(created_at__hour__in=[functions.ExtractHour(earlier), functions.ExtractHour(now)]),
        # With USE_TZ, Django compares a Trunc with any column rightly only if the Trunc is in UTC.
        Q(created_at__gte=functions.TruncHour(earlier, tzinfo=UTC)),
        Q(created_at__lt=functions.TruncHour(now + HOUR, tzinfo=UTC)),
    ):
        assert Delivery.objects.filter(condition).count() == 1, condition


@pytest.mark.parametrize(
    "zone", ["UTC", *(pytest.param(z, marks=with_zones) for z in ("Asia/Tokyo", "America/Lima"))]
)
def test_without_use_tz_times_compare_with_those_of_the_projects_models(settings, zone):
    settings.USE_TZ, settings.TIME_ZONE = False, zone
    with time_machine.travel(MOMENTS[1].timestamp(), tick=False):
        add("both")
    for one, other in (Delivery, Twin), (Twin, Delivery):
        times = other.objects.values("created_at")
        for condition in (
            Q(created_at=times[:1]),
            Q(created_at__in=times),
            Q(created_at__lte=Subquery(times[:1]), created_at__gte=Subquery(times[:1])),
            Exists(times.filter(created_at=OuterRef("created_at"))),
        ):
            assert one.objects.filter(condition).count() == 1
        apart = one.objects.values_list(F("created_at") - Subquery(times[:1]), flat=True)
        assert list(apart) == [timedelta(0)]


@pytest.mark.databases("sqlite")
def test_with_use_tz_djangos_classes_are_extended_only_for_the_databases_that_need_it(spawn):
    # In a new process, because other tests turn USE_TZ off.
    child = spawn.python(
        """
        from django.db.models import lookups
        from django.db.models.expressions import TemporalSubtraction
        from django.db.models.functions import Extract, TruncDay
        from django.test import override_settings

        def extended_for(cls):
            vendors = "postgresql", "mysql", "sqlite"
            methods = {vendor: getattr(cls, f"as_{vendor}", None) for vendor in vendors}
            return [v for v, m in methods.items() if m and m.__module__.startswith("django_actors")]

        assert extended_for(Extract) == extended_for(TruncDay) == ["postgresql"]
        assert extended_for(lookups.Exact) == extended_for(TemporalSubtraction) == ["mysql"]
        with override_settings(USE_TZ=False):
            assert len(extended_for(Extract)) == len(extended_for(lookups.Exact)) == 3
        """
    )
    assert child.wait() == 0


@pytest.mark.parametrize("form", ["json", "jsonl", "xml"])
def test_a_dump_loads_again(form, tmp_path):
    def everything():
        return [list(m.objects.order_by("pk").values()) for m in (Instance, Message, Delivery)]

    # Django's JSON keeps milliseconds.
    with time_machine.travel(MOMENTS[0], tick=False):
        for payload in None, "null", "", {"b": 1, "a": [None, 10**30, "<é>"]}:
            outbox.enqueue("echo", payload=payload, run_after=60)
        Cart.ref("c").add.using(idempotency_key="k")("tea")
        Journal.ref("j").fail.using(max_attempts=1).enqueue("x")
        drain()
        waiting = Cart.ref("c").add.enqueue("tea")
    before, dump = everything(), tmp_path / f"dump.{form}"
    call_command("dumpdata", "django_actors", format=form, output=dump, verbosity=0)
    for model in Instance, Message, Delivery:
        model.objects.all().delete()
    call_command("loaddata", dump, verbosity=0)

    assert everything() == before
    assert waiting.wait() == 2
