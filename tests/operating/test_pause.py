import pytest

from django_actors import outbox
from django_actors.authorization import SHELL
from django_actors.models import Delivery, PausedChannel
from tests.operating import rows

pytestmark = pytest.mark.django_db


def test_a_worker_skips_a_paused_channel_and_sends_it_all_once_resumed(spawn, command):
    assert command("actors_pause", "echo").code == 0
    outbox.enqueue("echo", payload={"n": 1})
    outbox.enqueue("echo", payload={"n": 2}, digest_key="d")
    outbox.enqueue("email", recipient="a@example.com", payload={"subject": "s", "body": "b"})
    mail = {"EMAIL_BACKEND": "django.core.mail.backends.locmem.EmailBackend"}

    def after_a_worker():
        assert spawn.unsupervised_worker("--burst", settings=mail).wait() == 0
        return list(Delivery.objects.order_by("pk").values_list("status", "claim_count"))

    assert after_a_worker() == [("pending", 0), ("pending", 0), ("success", 1)]
    assert "echo (paused)" in command("actors_status").output
    assert command("actors_resume", "echo").output == "Resumed echo.\n"
    assert after_a_worker() == [("success", 1)] * 3


def test_doing_it_twice_says_so_and_succeeds(command):
    names = ["actors_pause", "actors_pause", "actors_resume", "actors_resume"]
    runs = [command(name, " Echo ") for name in names]
    assert [run.code for run in runs] == [0] * 4
    assert runs[1].output == "echo was already paused.\n"
    assert runs[3].output == "echo was not paused.\n"


@pytest.mark.parametrize("name", ["actors_pause", "actors_resume"])
def test_a_misspelt_channel_is_refused(command, name):
    run = command(name, "emial")
    assert (run.code, PausedChannel.objects.count()) == (1, 0)
    assert "Did you mean 'email'?" in run.error


def test_a_channel_that_only_another_process_defines_can_be_paused_and_resumed(command):
    rows.delivery(channel="elsewhere")
    assert command("actors_pause", "elsewhere").code == 0
    Delivery.objects.all().delete()
    assert command("actors_resume", "elsewhere").output == "Resumed elsewhere.\n"


@pytest.mark.parametrize(
    ("arguments", "action"),
    [
        (["actors_pause", "echo"], "pause_channel"),
        (["actors_resume", "email"], "resume_channel"),
        (["actors_status"], "status"),
        (["actors_doctor"], "doctor"),
    ],
)
def test_each_command_asks_the_administration_hook(command, actors_settings, arguments, action):
    command("actors_pause", "email")
    actors_settings(AUTHORIZE_ADMINISTRATION=lambda request: request.action != action)
    refused = command(*arguments)
    assert (refused.code, refused.output) == (1, "")
    assert [paused.channel for paused in PausedChannel.objects.all()] == ["email"]
    actors_settings(AUTHORIZE_ADMINISTRATION=lambda r: (r.action, r.context) == (action, SHELL))
    assert command(*arguments).code == 0


@pytest.mark.parametrize("name", ["actors_pause", "actors_resume"])
def test_the_hook_is_told_which_channel(command, actors_settings, name):
    actors_settings(AUTHORIZE_ADMINISTRATION=lambda r: r.arguments.get("channel") != "email")
    assert (command(name, " Email ").code, command(name, "echo").code) == (1, 0)
