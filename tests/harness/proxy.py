"""A loopback TCP proxy that can delay, cut or freeze the connections through it."""

import contextlib
import re
import selectors
import socket
import threading
import time

from tests.harness.server import HOST


class Proxy:
    """`with Proxy(host, port) as proxy:` forwards from `proxy.port` until the block ends."""

    def __init__(self, host, port, delay=0):
        self.target, self.delay = (host, int(port)), delay
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        #: How many replies `cut_reply_to` has withheld.
        self.replies_cut = 0
        #: Whether a client has sent something that a freeze is holding back.
        self.holding = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._pattern = None
        self._links = []
        self._closed = self._refusing = False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *exc_info):
        self._closed = True
        socket.create_connection((HOST, self.port)).close()
        self._acceptor.join()
        self._listener.close()
        self.cut()
        self.thaw()
        for thread, _ in self._links:
            thread.join()

    def cut(self):
        """Close every open connection. New ones still get through."""
        for _, ends in self._links.copy():
            for end in ends:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def refusing(self):
        """As a server that is down: no connection, old or new, gets through."""
        self._refusing = True
        self.cut()
        yield
        self._refusing = False

    def freeze(self):
        """Forward nothing, on old or new connections, and close none."""
        self._flowing.clear()

    def thaw(self):
        self._flowing.set()

    def cut_reply_to(self, pattern):
        """Forward the next request that matches, and close its connection when the reply comes."""
        self._pattern = re.compile(pattern)

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closed:
                client.close()
                return
            if self._refusing:
                client.close()
                continue
            try:
                server = socket.create_connection(self.target)
            except OSError:
                client.close()
                continue
            thread = threading.Thread(target=self._link, args=[client, server], daemon=True)
            self._links.append((thread, (client, server)))
            thread.start()

    def _link(self, client, server):
        with client, server, selectors.DefaultSelector() as selector, contextlib.suppress(OSError):
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(end, selectors.EVENT_READ)
            doomed = False
            while True:
                source = selector.select()[0][0].fileobj
                data = source.recv(65536)
                self.holding |= source is client and not self._flowing.is_set()
                self._flowing.wait()
                if not data:
                    return
                if source is server and doomed:
                    self.replies_cut += 1
                    return
                if source is client and (pattern := self._pattern) and pattern.search(data):
                    doomed, self._pattern = True, None
                if self.delay:
                    time.sleep(self.delay)
                (server if source is client else client).sendall(data)
