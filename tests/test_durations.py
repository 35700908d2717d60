from datetime import timedelta

import pytest

from django_actors.timing.durations import parse_duration

pytestmark = pytest.mark.databases("sqlite")

SPELLINGS = {
    timedelta(0): ["0s", "PT0S"],
    timedelta(days=7): ["7d", "7 days", " 7\N{NO-BREAK SPACE}Days\n", "P7D", "p1w", "1 week"],
    timedelta(hours=36): ["36H", "1d12h", "P1DT12H", "1.5 d"],
    timedelta(minutes=90): [
        *("1h30m", "1h 30m", "1 hour, 30 minutes", "1 hr and 30 mins"),
        *("1.5h", "PT1H30M", "PT1,5H"),
    ],
    timedelta(seconds=90): ["90 sec", "1m30s"],
    timedelta(milliseconds=250): ["250ms", ".25s", "PT0.25S"],
    timedelta(weeks=2): ["2w"],
    timedelta(days=999_999_999): ["999999999d"],
}


@pytest.mark.parametrize(
    ("text", "expected"), [(text, length) for length, texts in SPELLINGS.items() for text in texts]
)
def test_a_duration_is_read_as_people_type_it(text, expected):
    assert parse_duration(text) == expected


@pytest.mark.parametrize(
    ("cause", "texts"),
    [
        ("no unit; add one of ms, s, m, h, d or w", ["7", " 1.5 ", "0"]),
        ("months or years", ["1 month", "2y", "3mo", "P1M", "P1Y2D"]),
        ("negative", ["-7d", "- 1h", "-P7D", "\N{MINUS SIGN}1s"]),
        ("unknown unit 'fortnights'", ["2 fortnights"]),
        ("not a duration", ["", "soon", "d", "1h30", "1,5h", "P", "PT", "P1H", "1h -5m", "1\0s"]),
        ("too long", ["1000000000d", "9" * 10_000 + "s"]),
    ],
)
def test_a_refusal_names_its_cause(cause, texts):
    for text in texts:
        with pytest.raises(ValueError, match=cause):
            parse_duration(text)
