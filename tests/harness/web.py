"""Real web servers on a free loopback port, and a client that reads only when it is asked to."""

import json
import re
import socket
import struct
from contextlib import ExitStack

from tests.harness.concurrency import eventually
from tests.harness.server import HOST

PATIENCE = 30

#: Snippets for `Spawner.python`.
UVICORN = f"""
import resource, uvicorn
from django.core.asgi import get_asgi_application

resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
uvicorn.run(get_asgi_application(), host="{HOST}", port=0, lifespan="off", access_log=False)
"""
# A browser opens spare connections, on which a sync worker would wait.
GUNICORN = f"""
import sys
from gunicorn.app.wsgiapp import run

sys.argv[1:] = ["--bind={HOST}:0", "--threads=4", "--no-control-socket"]
sys.argv += ["django.core.wsgi:get_wsgi_application()"]
run()
"""


class Site(ExitStack):
    """The server that `child` runs. Leaving the block closes the requests made through it."""

    def __init__(self, child):
        super().__init__()
        self.child, self.headers = child, {"Host": HOST}
        child.wait_for_output(f"http://{HOST}:")
        self.url, port = re.search(rf"(http://{HOST}:(\d+)) ", child.output).groups()
        self.port = int(port)

    def get(self, path, **headers):
        """Returns once the request is sent."""
        return self.enter_context(Request(self.port, path, self.headers | headers))

    def gauge(self, name):
        """For a site that routes `gauges/<name>` to `tests.harness.gauges.read`."""
        with Request(self.port, f"/gauges/{name}", self.headers) as request:
            return int(request.rest())

    def wait_for(self, **wanted):
        """Until these gauges have these values."""

        def found():
            return {name: self.gauge(name) for name in wanted}

        try:
            eventually(lambda: found() == wanted, PATIENCE, interval=0.1)
        except AssertionError:
            raise AssertionError(f"Wanted {wanted}, but found {found()}.") from None


class Request:
    """It speaks HTTP/1.0, where a body is not cut into chunks and ends with the connection."""

    def __init__(self, port, path, headers):
        self._socket = socket.create_connection((HOST, port), PATIENCE)
        lines = [f"GET {path} HTTP/1.0", *(f"{name}: {value}" for name, value in headers.items())]
        self._socket.sendall("\r\n".join([*lines, "", ""]).encode())
        self._file, self._status = self._socket.makefile("rb"), None
        #: The milliseconds that the stream has asked its client to wait before it comes back.
        self.retry = None

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def fileno(self):
        return self._socket.fileno()

    def status(self):
        if self._status is None:
            self._status = int(self._file.readline().split()[1])
            while self._file.readline().strip():
                pass
        return self._status

    def rest(self):
        """What is left of the body, once it has ended."""
        self.status()
        return self._file.read().decode()

    def result(self):
        """The JSON of the next server-sent event."""
        assert self.status() == 200, (self.status(), self.rest())
        for line in self._file:
            field, _, value = line.partition(b": ")
            if field == b"retry":
                self.retry = int(value)
            elif field == b"data":
                assert self._file.readline() == b"\n"
                return json.loads(value)
        raise EOFError("The stream has ended.")

    def close(self):
        self._file.close()
        self._socket.close()

    def reset(self):
        """Go without a goodbye, as a client that crashes does."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()
