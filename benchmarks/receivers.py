"""A mail server and a webhook receiver on the loopback address, which accept everything.

Each stamps the number that it finds after `MARK`. They do as little as they can, since they share
the machine's cores with the sender.
"""

import asyncio
import re

from benchmarks import stamps
from tests.harness.server import HOST

MARK = "number-"
_NUMBER = re.compile(rf"{MARK}(\d+)".encode())
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
_LARGEST_MAIL = 2**20


async def _smtp(reader, writer):
    writer.write(b"220 ready\r\n")
    while (command := (await reader.readline())[:4].upper()) not in (b"QUIT", b""):
        if command == b"DATA":
            writer.write(b"354 go on\r\n")
            _stamp(await reader.readuntil(b"\r\n.\r\n"))
        writer.write(b"250 ok\r\n")
    writer.write(b"221 bye\r\n")
    writer.close()


async def _http(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    _stamp(await reader.readexactly(int(_LENGTH.search(head)[1])))
    writer.write(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
    writer.close()


def _stamp(content):
    stamps.mark(int(_NUMBER.search(content)[1]))


def serve(protocol):
    """Print a free port, and serve "smtp" or "http" on it until killed."""

    async def run():
        handler = {"smtp": _smtp, "http": _http}[protocol]
        server = await asyncio.start_server(handler, HOST, 0, limit=_LARGEST_MAIL)
        print(server.sockets[0].getsockname()[1], flush=True)
        await server.serve_forever()

    asyncio.run(run())
