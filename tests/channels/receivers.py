"""Servers on loopback, well and badly behaved."""

import socketserver
import threading
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from http.client import parse_headers

SECRET = "whsec_" + b64encode(b"the first key, of thirty-two b.s").decode()
OTHER_SECRET = "whsec_" + b64encode(b"the second key, for the rotation").decode()


@dataclass
class Request:
    line: str
    headers: dict
    body: bytes


class Listener(socketserver.ThreadingTCPServer):
    """Hands each connection to `script(connection)`."""

    request_queue_size = 32

    def __init__(self, script, tls=None, host="127.0.0.1"):
        super().__init__((host, 0), None)
        self.script, self.tls = script, tls
        self.port = self.server_address[1]
        self.connections = 0
        self.requests = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, sock, address):
        self.connections += 1
        sock.settimeout(30)
        with suppress(OSError):
            sock = self.tls.wrap_socket(sock, server_side=True) if self.tls else sock
            with sock, sock.makefile("rb") as file:
                self.script(Connection(self, sock, file))

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


@dataclass
class Connection:
    listener: Listener
    sock: object
    file: object

    def read_request(self):
        line = self.file.readline().decode().strip()
        headers = {name.lower(): value for name, value in parse_headers(self.file).items()}
        request = Request(line, headers, self.file.read(int(headers.get("content-length", 0))))
        self.listener.requests.append(request)
        return request

    def repeat(self, chunk, pause):
        while not self.listener.closing.wait(pause):
            self.sock.sendall(chunk)


def answers(status, *headers):
    lines = [f"HTTP/1.1 {status} Whatever", *headers, "Content-Length: 0", "", ""]
    return sends("\r\n".join(lines).encode())


def sends(start, then=None, pause=0.02):
    """Reads the request, sends `start`, and then sends `then` for ever."""

    def script(connection):
        connection.read_request()
        connection.sock.sendall(start)
        if then is not None:
            connection.repeat(then, pause)

    return script


def speaks_first(start, then):
    def script(connection):
        connection.sock.sendall(start)
        connection.repeat(then, 0.02)

    return script


def echoes(template):
    """Puts all that it was told, on one line, at each %s of the template."""

    def script(connection):
        request = connection.read_request()
        told = " ".join([request.line, *request.headers.values(), SECRET])
        connection.sock.sendall(template.replace("%s", told).encode())

    return script


OK = b"HTTP/1.1 200 OK\r\n"

NEVER_FINISH_REPLYING = {
    "hangs": sends(b"", b""),
    "trickles-status-line": sends(b"HTTP/1.1 200 ", b"O"),
    "trickles-headers": sends(OK + b"X-Slow: ", b"a"),
    "continues-for-ever": sends(b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
}
