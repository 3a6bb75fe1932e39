"""A TCP proxy on loopback that can delay, throttle and cut its connections."""

import socket
import struct
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

_QUEUE_SECONDS = 0.05


def _like_ethernet(end):
    """With loopback's 64 KiB segments, a sender's kernel would queue megabytes."""
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)


class Proxy:
    """Its connections share `mbit` in each direction. It has no packet loss and no slow start.

    Attributes:
        is_down: New connections are closed at once.
        is_half_open: A cut reaches only the client, as when a laptop changes its network.
        cut_at_reply: Bytes of requests after which the next reply is lost with its connection.
        cut_at_bytes: The totals of both directions' bytes at which it cuts, in order.
        silence: Seconds for which nothing arrives before such a cut.
    """

    def __init__(self, address, rtt=0.0, mbit=None):
        self.lead_to(address)
        self._rtt, self._mbit, self._free_at = rtt, mbit, {True: 0.0, False: 0.0}
        self._listener = socket.create_server(("127.0.0.1", 0))
        if mbit:
            _like_ethernet(self._listener)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_down, self.is_half_open, self.cut_at_reply = False, False, None
        self.cut_at_bytes, self.silence = [], 0
        self.cuts = self.uploaded = self.downloaded = 0
        self._pairs, self._orphans, self._lock = [], [], threading.RLock()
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
                far = socket.socket()
                if self._mbit:
                    _like_ethernet(far)
                far.connect(self._target)
                self._pairs.append((near, far))
                for ends in ((near, far, True), (far, near, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _read_ahead(self, source, is_upload, wire):
        """Put each piece on `wire` with the time at which it arrives."""
        with suppress(OSError):
            while data := source.recv(32 << 10):
                with self._lock:
                    now, cost = time.monotonic(), len(data) * 8 / (self._mbit * 1e6)
                    sent = self._free_at[is_upload] = max(now, self._free_at[is_upload]) + cost
                wire.put((sent + self._rtt / 2, data))
                if sent - now > _QUEUE_SECONDS:
                    time.sleep(sent - now - _QUEUE_SECONDS / 2)
        wire.put(None)

    def _arrivals(self, source, is_upload):
        if not self._mbit:
            yield from iter(lambda: source.recv(1 << 16), b"")
            return
        arguments = (source, is_upload, wire := SimpleQueue())
        threading.Thread(target=self._read_ahead, args=arguments, daemon=True).start()
        for due, data in iter(wire.get, None):
            if (seconds := due - time.monotonic()) > 0:
                time.sleep(seconds)
            yield data

    def _count(self, data, is_upload):
        """False if the connection is cut before `data` arrives."""
        with self._lock:
            if self.cut_at_bytes and self.uploaded + self.downloaded >= self.cut_at_bytes[0]:
                del self.cut_at_bytes[0]
                time.sleep(self.silence)
            elif is_upload:
                self.uploaded += len(data)
                return True
            # Pings and window updates are shorter.
            elif self.cut_at_reply is None or self.uploaded <= self.cut_at_reply or len(data) <= 60:
                self.downloaded += len(data)
                return True
            else:
                self.cut_at_reply = None
            self.cut()
            return False

    def _pump(self, source, target, is_upload):
        with suppress(OSError):
            for data in self._arrivals(source, is_upload):
                if source in self._orphans or target in self._orphans:
                    break
                if not self._count(data, is_upload):
                    break
                target.sendall(data)
        with self._lock:
            if source not in self._orphans:
                _shut(source)  # Closing alone would not end a read on another thread.
                source.close()
            if target not in self._orphans:
                _shut(target)

    def lose_next_reply(self):
        self.cut_at_reply = self.uploaded

    def cut_after(self, *counts):
        """Cut once for each count, when that many more bytes have been carried."""
        self.cut_at_bytes = [self.uploaded + self.downloaded + count for count in counts]

    def cut(self):
        with self._lock:
            self.cuts += 1
            while self._pairs:
                near, far = self._pairs.pop()
                _reset_at_close(near)
                (self._orphans.append if self.is_half_open else _shut)(far)
                _shut(near)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.is_half_open = False
        self.cut()
        for far in self._orphans:
            _shut(far)
            far.close()


def _reset_at_close(end):
    """After a mere FIN, a sender that faces a closed window waits for its 20 s timeout."""
    with suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
