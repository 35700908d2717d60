import pytest
from django.core import checks
from django.core.management import call_command
from django.db import connection


def errors():
    found = checks.run_checks(tags=["django_actors"])
    return [f"{problem.msg} {problem.hint}" for problem in found if problem.is_serious()]


def test_sound_settings_pass(actors_settings):
    actors_settings(MAX_PAYLOAD_BYTES=2048, CALL_TIMEOUT=0.5, AUTHORIZE_QUERY=lambda request: True)
    assert errors() == []


@pytest.mark.parametrize("typed", ["AUTHORISE_MESSAGE", "authorize_message", "AUTHORIZE_MESSAGES"])
def test_a_misspelt_setting_suggests_the_right_name(actors_settings, typed):
    actors_settings(**{typed: None})
    [error] = errors()
    assert typed in error
    assert '"AUTHORIZE_MESSAGE"' in error


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AUTHORIZE_MESSAGE", "tests.nowhere.allow"),
        ("AUTHORIZE_MESSAGE", ""),
        ("AUTHORIZE_QUERY", True),
        ("MAX_PAYLOAD_BYTES", 0),
        ("MAX_STATE_BYTES", "5 MiB"),
        ("RETAINED_IDEMPOTENCY_KEYS", -1),
        ("CALL_TIMEOUT", None),
        ("CALL_TIMEOUT", float("inf")),
        ("TURN_TIMEOUT", 0),
        ("MESSAGE_RETENTION", 30),
    ],
)
def test_a_bad_value_is_named(actors_settings, name, value):
    actors_settings(**{name: value})
    [error] = errors()
    assert name in error


def test_settings_that_are_no_dict_are_named(settings):
    settings.DJANGO_ACTORS = [("CALL_TIMEOUT", 1)]
    [error] = errors()
    assert "DJANGO_ACTORS" in error


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_an_isolation_level_above_read_committed_is_an_error(monkeypatch, database_name):
    sound, strict = (2, 3) if database_name == "postgres" else ("read committed", "repeatable read")
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "isolation_level", sound)
    assert errors() == []
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "isolation_level", strict)
    [error] = errors()
    assert "READ COMMITTED" in error


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(("mode", "advised"), [(None, True), ("IMMEDIATE", False)])
def test_sqlite_is_advised_to_use_immediate_transactions_and_wal(monkeypatch, mode, advised):
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "transaction_mode", mode)
    hints = [str(problem.hint) for problem in checks.run_checks(tags=["django_actors"])]
    assert any("IMMEDIATE" in hint and "WAL" in hint for hint in hints) is advised
    assert errors() == []


@pytest.mark.django_db
def test_the_migrations_match_the_models(capsys):
    call_command("makemigrations", "django_actors", "--check", "--dry-run")
    assert "No changes detected" in capsys.readouterr().out
