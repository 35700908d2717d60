import os
import signal
import socket
import subprocess
from argparse import ArgumentParser
from contextlib import suppress
from datetime import timedelta
from threading import Thread
from typing import Any

import uvicorn
from django.conf import settings
from django.contrib.staticfiles.handlers import ASGIStaticFilesHandler
from django.core.management import call_command
from django.core.management.base import BaseCommand, CommandError
from django.utils.crypto import get_random_string

from config.asgi import application
from demo.opening import MANAGE, ORGANISER, PRICE, user_called
from django_actors import SYSTEM
from shop.actors import HOLD_TIME, Show

HOST = "127.0.0.1"
SEATS = [f"{row}{number}" for row in "ABCD" for number in range(1, 9)]
SHOWS = {
    "rush": ("The Midnight Rush", timedelta(seconds=10)),
    "concert": ("The Evening Concert", HOLD_TIME),
}


class Command(BaseCommand):
    help = "Run the shop and a worker on this machine, with new passwords, until Ctrl-C."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--port", type=int, default=8000, help="0 picks a free one.")

    def handle(self, *args: Any, port: int, **options: Any) -> None:
        with suppress(KeyboardInterrupt), _listen(port) as listener:
            call_command("migrate", verbosity=0)
            _open_shows()
            # The site or the worker may write a receipt, whose link needs the port.
            address = f"http://{HOST}:{listener.getsockname()[1]}"
            settings.SHOP_URL = os.environ["SHOP_URL"] = address
            site = f"{address}/"
            self.stdout.write(f"Shop   {site}")
            self.stdout.write(f"       buyer1  password {_new_password('buyer1')}")
            self.stdout.write(f"       buyer2  password {_new_password('buyer2')}")
            self.stdout.write(f"Admin  {site}admin/")
            self.stdout.write(f"       admin   password {_new_password('admin', admin=True)}")
            self.stdout.write("Mail is printed below. Ctrl-C stops the site and the worker.\n\n")
            self.stdout.flush()
            server = _Server()
            serving = Thread(target=server.run, args=[[listener]], daemon=True)
            serving.start()
            try:
                _run_worker()
            finally:
                server.should_exit = True
                serving.join()


def _run_worker() -> None:
    """Run a worker, as production would, until Ctrl-C or SIGTERM has stopped it."""
    unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([*MANAGE, "actors_worker"], env=unbuffered) as worker:
        # A terminal's Ctrl-C reaches the worker twice this way, which the worker counts as once.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda received, _frame: worker.send_signal(received))
    if worker.returncode:
        raise CommandError(f"The worker ended with the exit code {worker.returncode}.")


class _Server(uvicorn.Server):
    def __init__(self) -> None:
        config = uvicorn.Config(
            ASGIStaticFilesHandler(application),
            lifespan="off",
            # A line for each request would bury the mail.
            log_level="warning",
            timeout_graceful_shutdown=2,
        )
        config.load()
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Else uvicorn would wait for each stream, and then cancel it with a traceback.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise CommandError(
            f"Cannot listen on port {port} ({error}). Choose another: make serve PORT=8001"
        ) from None


def _open_shows() -> None:
    for show_id, (title, hold_time) in SHOWS.items():
        show = Show.ref(show_id, authorization_context=SYSTEM)
        if not show.snapshot().seats:
            show.open(title, ORGANISER, SEATS, PRICE, hold_time)


def _new_password(name: str, *, admin: bool = False) -> str:
    user, password = user_called(name), get_random_string(10, "abcdefghjkmnpqrstuvwxyz23456789")
    user.is_staff = user.is_superuser = admin
    user.set_password(password)
    user.save()
    return password
