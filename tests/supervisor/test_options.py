"""The options that choose channels, and the options and sizes that `actors_worker` refuses."""

import io
import os

import pytest
from django.core.management import CommandError, call_command

from django_actors import outbox
from django_actors.exceptions import InvalidPayload
from django_actors.models import Delivery
from django_actors.sizes import memory_size
from tests.supervisor import actors

pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.django_db(transaction=True)]

TASKS, ORDERED, SINGLE = "task:default", "supervised.ordered", "supervised.single"


def burst(*arguments, **options):
    call_command("actors_worker", "--burst", *arguments, stdout=io.StringIO(), **options)


@pytest.fixture
def sent(worker_settings, gate):
    """Enqueues on three channels, and returns a function that names those which have sent."""
    gate.open()
    actors.wait_in_child.enqueue(gate.path)
    outbox.enqueue(ORDERED)
    outbox.enqueue(SINGLE)
    return lambda: {row.channel for row in Delivery.objects.filter(status="success")}


@pytest.mark.parametrize(
    ("arguments", "channels"),
    [
        (["--channel=task:*"], {TASKS}),
        (["--channel=supervised.*"], {ORDERED, SINGLE}),
        (["--channel=supervised.[o]rdere?", "--channel", ORDERED], {ORDERED}),
        (["--exclude-channel=task:*"], {ORDERED, SINGLE}),
        (["--exclude-channel", ORDERED, "--exclude-channel", TASKS], {SINGLE}),
    ],
)
def test_channels_are_chosen_and_left_out_by_name_or_pattern(sent, arguments, channels):
    burst(*arguments)
    assert sent() == channels


def test_the_choice_of_channels_reaches_a_worker_process(sent, worker):
    assert worker("--burst", "--channel=supervised.*", "--exclude-channel=*.single").wait() == 0
    assert sent() == {ORDERED}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *[
            ([f"--processes={n}"], "--processes: .* not auto")
            for n in ("0", "-1", "257", "1.5", "²", "")
        ],
        *[([f"--grace={age}"], "--grace: ") for age in ("soon", "-1s", "")],
        *[([f"--max-memory={size}"], "--max-memory: ") for size in ("much", "500", "-1GiB", "")],
        (["--channel=tsak:*"], r"--channel 'tsak:\*' matches no channel. Known: .*supervised"),
        (["--exclude-channel=tsak:*"], r"--exclude-channel 'tsak:\*' matches no channel"),
        (["--exclude-channel=supervised.singel"], "supervised.singel"),
        (["--channel=\x1b[2J*"], r"\\x1b"),
        (["--channel", SINGLE, "--exclude-channel=super*"], "--exclude-channel leaves out every"),
        (["--only=deliveries", "--exclude-channel=*"], "--exclude-channel leaves out every"),
        (["--only=messages", "--exclude-channel", SINGLE], "--exclude-channel has no effect"),
        (["--reload"], "--reload keeps running, and --burst exits"),
    ],
)
def test_a_bad_option_is_refused_by_name(arguments, words):
    with pytest.raises(CommandError, match=words):
        burst(*arguments)


@pytest.mark.parametrize(
    "option", ["--processes=2", "--processes=auto", "--grace=0s", "--max-memory=1GiB", "--reload"]
)
def test_call_command_refuses_what_needs_a_supervisor(option):
    with pytest.raises(CommandError, match=f"{option.split('=')[0]} needs .* through call_command"):
        call_command("actors_worker", option)


def test_call_command_says_that_it_runs_tasks_in_the_calling_process(sent, caplog, gate):
    burst()
    assert gate.arrivals == [os.getpid()]
    assert "no child processes through call_command" in caplog.text


def test_two_processes_are_refused_on_sqlite(worker):
    supervisor = worker("--processes=2")
    assert supervisor.wait() == 1
    assert "CommandError: --processes 2 is refused on SQLite" in supervisor.output


@pytest.mark.parametrize(
    ("size", "number"),
    [
        ("512MiB", 512 * 2**20),
        (" 1.5 gb ", 1_500_000_000),
        ("2G", 2 * 2**30),
        ("256Mi", 256 * 2**20),
        (16 * 2**20, 16 * 2**20),
    ],
)
def test_a_size_has_a_binary_or_a_decimal_unit(size, number):
    assert memory_size(size, "max_memory") == number


@pytest.mark.parametrize(
    "size", [True, None, 1e9, 512, "0", "15MiB", "2000TiB", "1e9", "1,5GB", "1 GiBs", "inf", b"1G"]
)
def test_a_bad_size_is_refused_with_examples(size):
    with pytest.raises(InvalidPayload, match=r"max_memory is .*'512MiB'"):
        memory_size(size, "max_memory")
