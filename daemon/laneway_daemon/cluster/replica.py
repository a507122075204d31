"""A replica runs one daemon, and passes requests to that daemon's socket."""

import asyncio
import os
import secrets
import subprocess
import tempfile
import threading
import time
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

import laneway
from laneway_abi.processes.children import child_environment, module_command
from laneway_abi.protocol.answers import Answer, AnyAnswer, Chunk, Goodbye, Welcome, is_last
from laneway_abi.protocol.frames import TRUSTED_LIMIT_BYTES, FrameDecoder, typed_reader
from laneway_abi.protocol.records import Status
from laneway_daemon.configuration import as_flags
from laneway_daemon.settings import Settings

_read = typed_reader(AnyAnswer | Welcome | Goodbye)
_READY_POLL_S = 0.05
_READ_BYTES = 2**16
_GATHER_S = 0.05  # Ray takes milliseconds of CPU over a message, however little is in it


class Replica:
    """A replica is the Ray Serve deployment that runs one daemon of a cluster as its child.

    It passes the gateways' requests to that daemon's Unix socket. It dies with its daemon, and its
    daemon with it, so Ray has one kind of failure to mend.
    """

    _retired = False

    def __init__(self, settings: Settings, home: str | None) -> None:
        self._id = secrets.token_hex(8)
        environment = {k: v for k, v in child_environment().items() if not k.startswith("LANEWAY_")}
        with tempfile.TemporaryDirectory(prefix="laneway-") as folder:
            socket = Path(folder, "socket")
            own = replace(settings, socket=str(socket), http=None, api_key_file=None, trace=None)
            self._daemon = subprocess.Popen(
                module_command("laneway_daemon", *as_flags(own)),
                env=environment | ({"HOME": home} if home else {}),
                stdin=subprocess.DEVNULL,
            )
            self._wait_until_ready(socket)
            # The socket is reached through this, and has no name to leave behind after a kill.
            self._path = f"/proc/self/fd/{os.open(socket, os.O_PATH)}"
        threading.Thread(target=self._die_with_daemon, daemon=True).start()

    def __del__(self) -> None:
        """Note that Ray is retiring this replica. The daemon ends when this process does."""
        self._retired = True

    async def relay(self, frames: bytes, prefixes: object) -> AsyncIterator[list[Answer]]:
        """Send the daemon `frames`, an encoded `Hello` and request, and yield lists of answers.

        A list may be empty, and streamed chunks are gathered for `_GATHER_S`. It ends at the last
        answer, or when the daemon closes the connection. Only `PrefixRouter` reads `prefixes`.
        """
        incoming, outgoing = await asyncio.open_unix_connection(self._path)
        decoder = FrameDecoder(TRUSTED_LIMIT_BYTES)
        with closing(outgoing):
            outgoing.write(frames)
            while data := await incoming.read(_READ_BYTES):
                decoder.feed(data)
                answers = [each for each in map(_read, decoder) if isinstance(each, Answer)]
                yield answers
                if answers and is_last(answers[-1]):
                    return
                if any(isinstance(answer, Chunk) for answer in answers):
                    await asyncio.sleep(_GATHER_S)

    async def identified_status(self) -> tuple[str, Status]:
        """Return an id that no other replica has, and the status of this one's daemon."""
        async with laneway.connect_async(self._path, reconnect_s=0) as client:
            return self._id, await client.status()

    async def check_health(self) -> None:
        """Raise if the daemon does not answer or its only model has failed, so Ray replaces it."""
        _, status = await self.identified_status()
        if len(status.models) == 1 and status.models[0].state == "failed":
            raise RuntimeError(status.detail)

    def _wait_until_ready(self, socket: Path) -> None:
        """Block until the daemon's status says ready, or raise RuntimeError if it exits first."""
        while self._daemon.poll() is None:
            with suppress(laneway.Unavailable), laneway.connect(socket, reconnect_s=0) as client:
                if client.status().ready:
                    return
            time.sleep(_READY_POLL_S)
        raise RuntimeError("a replica's daemon could not start; its log says why")

    def _die_with_daemon(self) -> None:
        """Wait for the daemon to exit, and then end this process unless Ray is retiring it."""
        self._daemon.wait()
        if not self._retired:
            os._exit(1)
