"""A TCP proxy on loopback that can cut its connections."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """
    Attributes:
        is_down: New connections are closed at once.
        cut_at_reply: Bytes of requests after which the next reply is lost with its connection.
    """

    def __init__(self, address):
        self.lead_to(address)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_down, self.cut_at_reply = False, None
        self.cuts = self.uploaded = self.downloaded = 0
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def lead_to(self, address):
        """Where new connections go."""
        host, _, port = address.rpartition(":")
        self._target = (host, int(port))

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self.is_down:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for ends in ((near, far, True), (far, near, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target, is_upload):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                if is_upload:
                    self.uploaded += len(data)
                elif (
                    self.cut_at_reply is not None
                    and self.uploaded > self.cut_at_reply
                    and len(data) > 60
                ):
                    self.cut_at_reply = None  # Pings and window updates are shorter.
                    self.cut()
                    break
                else:
                    self.downloaded += len(data)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def lose_next_reply(self):
        self.cut_at_reply = self.uploaded

    def cut(self):
        self.cuts += 1
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
