"""Executors, sizes and a task's own options are checked where they are declared."""

import pytest
from django.core import checks, mail

from django_actors import channels, outbox, tasks
from django_actors.exceptions import InvalidArguments, InvalidPayload, UnknownChannel
from django_actors.registry import get_channel
from django_actors.testing import drain
from tests.executors.tasks import process_id
from tests.executors.workers import stored
from tests.tasks.framework import ours, task_backends

pytestmark = pytest.mark.databases("sqlite")

MIB = 1024**2
BAD_OPTIONS = [
    ({"executor": "fork"}, "executor is 'fork', expected 'process' or 'thread'"),
    ({"executor": ["process"]}, "executor is ['process']"),
    ({"executor": "process", "max_memory": "lots"}, "max_memory is 'lots', expected a size"),
    ({"executor": "process", "max_memory": "1,5GB"}, "max_memory is '1,5GB', expected a size"),
    ({"executor": "process", "max_memory": "-1GiB"}, "max_memory is '-1GiB', expected a size"),
    ({"executor": "process", "max_memory": True}, "max_memory is True, expected a size"),
    ({"executor": "process", "max_memory": 512}, "max_memory is 512, which is 512 bytes"),
    ({"executor": "process", "max_runs_per_process": 0}, "max_runs_per_process"),
    ({"executor": "thread", "max_memory": "1GiB"}, "max_memory limits a child process"),
    ({"executor": "thread", "max_runs_per_process": 1}, "max_runs_per_process limits a child"),
    ({"timeout": 0}, "timeout must be more than zero, or None for no limit"),
]


def send(delivery):
    return "sent"


def declare(**options):
    outbox.channel("new", **options)(send)
    return get_channel("new")


def configure(**options):
    declare()
    channels.configure("new", **options)
    return get_channel("new")


def copy(**options):
    outbox.channel("original")(send)
    channels.copy("original", "new", **options)
    return get_channel("new")


in_each_way = pytest.mark.parametrize("way", [declare, configure, copy])


@in_each_way
@pytest.mark.parametrize(("options", "complaint"), BAD_OPTIONS)
def test_a_channels_bad_option_is_refused_by_name(way, options, complaint):
    with pytest.raises(InvalidPayload) as refusal:
        way(**options)
    assert complaint in str(refusal.value)


@pytest.mark.parametrize(("options", "complaint"), BAD_OPTIONS)
def test_a_queues_bad_option_is_named_by_a_system_check(settings, options, complaint):
    settings.TASKS = {"default": ours(reports=options)}
    [error] = task_backends["default"].check()
    assert (error.id, error.level) == ("django_actors.E010", checks.ERROR)
    assert error.msg.startswith("TASKS['default'], queue 'reports': ")
    assert complaint in error.msg


@in_each_way
def test_a_channel_takes_the_process_executor_and_its_limits(way):
    channel = way(executor=" Process ", max_memory="1GiB", max_runs_per_process=5)
    assert (channel.executor, channel.max_memory) == ("process", 1024 * MIB)
    assert channel.max_runs_per_process == 5


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (512 * MIB, ["512MiB", " 512 mib\n", "512M", "512Mi", "0.5GiB", "５１２MiB", 512 * MIB]),
        (1_500_000_000, ["1.5GB", "1500 MB", "1.5\N{NO-BREAK SPACE}gb", "1500000000"]),
    ],
)
def test_a_size_is_read_as_people_type_it(size, spellings):
    channel = declare(executor="process")
    for spelling in spellings:
        channels.configure("new", max_memory=spelling)
        assert channel.max_memory == size


def test_an_async_channel_cannot_have_the_process_executor():
    async def asend(delivery):
        pass

    with pytest.raises(InvalidPayload, match="'new' is an `async def`"):
        outbox.channel("new", executor="process")(asend)
    with pytest.raises(UnknownChannel):
        get_channel("new")
    assert outbox.channel("new", executor="thread")(asend)


@pytest.mark.django_db
class TestNoTimeLimit:
    def test_a_queue_has_none_unless_it_is_given_one(self, settings):
        given = {"reports": {"timeout": "2m"}, "open": {"timeout": None}}
        settings.TASKS = {"default": ours(["default", *given], **given)}
        limits = [get_channel(f"task:{name}").timeout for name in ("default", *given)]
        assert limits == [float("inf"), 120, float("inf")]
        result = process_id.enqueue()
        drain()
        assert stored(result).status == "success"

    @in_each_way
    def test_any_channel_may_have_none(self, way):
        assert way(timeout=None).timeout == float("inf")
        sent = outbox.enqueue("new")
        drain()
        assert stored(sent).result == "sent"

    @pytest.mark.usefixtures("mailoutbox")
    def test_a_built_in_channel_may_have_none(self):
        channels.copy("email", "patient", timeout=None)
        outbox.enqueue("patient", recipient="a@example.com", payload={"subject": "S", "body": "B"})
        drain(raise_errors=True)
        assert len(mail.outbox) == 1

    def test_an_option_that_is_left_out_keeps_the_limit(self):
        channel = declare(timeout=7)
        channels.configure("new", concurrency=2)
        channels.copy("new", "copy", concurrency=3)
        assert channel.timeout == get_channel("copy").timeout == 7


@pytest.mark.parametrize(
    "options",
    [{"max_attempts": 0}, {"max_attempts": "3"}, {"backoff": "soon"}, {"timeout": 0}],
    ids=str,
)
def test_a_tasks_bad_option_is_refused_by_name(options):
    with pytest.raises(InvalidPayload, match=next(iter(options))):
        tasks.options(**options)


def test_a_task_cannot_have_an_option_of_a_whole_queue():
    with pytest.raises(TypeError, match="concurrency"):
        tasks.options(concurrency=2)


def test_options_above_the_task_decorator_are_refused_with_the_right_order():
    with pytest.raises(InvalidArguments, match="with @task above it"):
        tasks.options(max_attempts=2)(process_id)
