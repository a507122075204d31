"""A relay between a client and a daemon that keeps the bytes which the client sent."""

import os
import socket
import threading
from contextlib import suppress


class Tap:
    def __init__(self, path, daemon_path):
        self.path = path
        self._daemon_path = daemon_path
        self._sent, self._client = [], None
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """End the latest connection, as a daemon's death would."""
        self._client.shutdown(socket.SHUT_RDWR)

    def bodies(self):
        """Yield the msgpack of each frame, one connection after another."""
        for sent in self._sent:
            rest = bytes(sent)
            while rest:
                end = 4 + int.from_bytes(rest[:4], "big")
                yield rest[4:end]
                rest = rest[end:]

    def _accept(self):
        while True:
            self._client, _ = self._listener.accept()
            daemon = socket.socket(socket.AF_UNIX)
            daemon.connect(str(self._daemon_path))
            self._sent.append(sent := bytearray())
            for ends in ((self._client, daemon, sent), (daemon, self._client, bytearray())):
                threading.Thread(target=_relay, args=ends, daemon=True).start()


def _relay(source, target, kept):
    with suppress(OSError):
        while True:
            data, descriptors, _, _ = socket.recv_fds(source, 2**16, 16)
            if not data:
                break
            kept += data
            socket.send_fds(target, [data], descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
