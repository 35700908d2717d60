import socket
import ssl
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from email import message_from_bytes, policy

import django
import pytest
from aiosmtpd.controller import Controller

from django_actors import outbox
from django_actors.registry import channels
from django_actors.testing import drain
from tests.channels.receivers import SECRET, Listener

SMTP_BACKEND = "django.core.mail.backends.smtp.EmailBackend"


@pytest.fixture(autouse=True)
def built_in_channels():
    """Undoes what a test configures or replaces."""
    before = dict(channels)
    channels.update({name: replace(channel) for name, channel in before.items()})
    yield
    channels.clear()
    channels.update(before)


@pytest.fixture
def deliver(db):
    """Enqueue, send, and return the row as it is afterwards."""

    def run(channel, **arguments):
        row = outbox.enqueue(channel, **arguments)
        drain()
        row.refresh_from_db()
        return row

    return run


@pytest.fixture
def listen():
    with ExitStack() as stack:

        def start(*arguments, **options):
            listener = Listener(*arguments, **options)
            stack.callback(listener.close)
            return listener

        yield start


@pytest.fixture
def closed_port():
    """Bound, so that it is nobody else's, but not listening."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-signed certificate for the name `localhost` alone, and its key."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture
def tls(certificate, monkeypatch):
    """A server's context, whose certificate this process trusts."""
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    return context


@pytest.fixture
def resolves(monkeypatch):
    """`resolves(function)` has `function(host)` stand in for DNS, and return IPv4 addresses."""

    def install(function):
        def getaddrinfo(host, port, *args, **kwargs):
            return [
                (socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in function(host)
            ]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)

    return install


@pytest.fixture
def post(deliver, actors_settings):
    """Send one webhook to a URL, or to a listener."""
    actors_settings(WEBHOOK_ALLOWED_NETWORKS=["127.0.0.1"])

    def run(url, secrets=(SECRET,), headers=None, payload=None):
        if isinstance(url, Listener):
            url = f"http://127.0.0.1:{url.port}/hook"
        actors_settings(WEBHOOK_ENDPOINT=lambda delivery: outbox.Endpoint(url, secrets, headers))
        return deliver("webhook", recipient="customer-1", payload=payload or {"type": "ping"})

    return run


@pytest.fixture
def mail_through(settings):
    """Point Django's mail at a port, in the way of this version of Django."""

    def point(port=None, backend=SMTP_BACKEND, **options):
        if port:
            options = {"host": "127.0.0.1", "port": port, **options}
        if django.VERSION >= (6, 1):
            settings.MAILERS = {"default": {"BACKEND": backend, "OPTIONS": options}}
            return
        settings.EMAIL_BACKEND = backend
        names = {"username": "HOST_USER", "password": "HOST_PASSWORD"}
        for name, value in options.items():
            setattr(settings, f"EMAIL_{names.get(name, name.upper())}", value)

    return point


class Mailbox:
    """An aiosmtpd handler. `refuse` maps an address, or "DATA", to the server's answer."""

    def __init__(self):
        self.refuse = {}
        self.envelopes = []
        self.port = None

    @property
    def messages(self):
        contents = (each.content.replace(b"\r\n", b"\n") for each in self.envelopes)
        return [message_from_bytes(content, policy=policy.default) for content in contents]

    async def handle_MAIL(self, server, session, envelope, address, options):  # noqa: N802
        if address not in self.refuse:
            envelope.mail_from = address
        return self.refuse.get(address, "250 OK")

    async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802
        if address not in self.refuse:
            envelope.rcpt_tos.append(address)
        return self.refuse.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        self.envelopes.append(envelope)
        return self.refuse.get("DATA", "250 OK")

    async def handle_QUIT(self, server, session, envelope):  # noqa: N802
        return self.refuse.get("QUIT", "221 Bye")


class AnyPortController(Controller):
    def _trigger_server(self):
        self.port = self.server.sockets[0].getsockname()[1]
        super()._trigger_server()


@pytest.fixture
def start_smtp():
    with ExitStack() as stack:

        def start(**options):
            mailbox = Mailbox()
            controller = AnyPortController(
                mailbox, "127.0.0.1", 0, server_hostname="localhost", ready_timeout=30, **options
            )
            controller.start()
            stack.callback(controller.stop)
            mailbox.port = controller.port
            return mailbox

        yield start


@pytest.fixture
def smtp(start_smtp, mail_through, settings):
    """A real SMTP server, which Django's mail goes to."""
    mailbox = start_smtp()
    mail_through(mailbox.port)
    settings.DEFAULT_FROM_EMAIL = "Shop <shop@example.com>"
    return mailbox
