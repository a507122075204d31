"""The daemon's entry point, which `laneway serve` becomes."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
from pathlib import Path

import uvloop

from laneway_abi import defaults
from laneway_abi.errors import Error
from laneway_abi.processes import die_with_parent
from laneway_daemon.doors.address import claim
from laneway_daemon.doors.unix import UnixDoor
from laneway_daemon.serving.service import Service
from laneway_daemon.settings import Settings, SettingsError, load_settings

log = logging.getLogger("laneway")

_EXIT_FAILED = 1
_EXIT_BAD_SETTINGS = 2


async def _serve(settings: Settings, listener: socket.socket) -> None:
    """The first SIGTERM or SIGINT starts the drain, and a second cuts it short."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)

    async def unless_signalled(work: asyncio.Future[None]) -> None:
        signalled = asyncio.create_task(signals.get())
        await asyncio.wait([work, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        if work.cancel():
            await asyncio.wait([work])
        else:
            work.result()

    async def load_and_serve() -> None:
        model = await service.start()
        log.info(
            "serving %s on %s, with a context of %d",
            settings.model,
            listener.getsockname(),
            model.context,
        )
        await asyncio.Future()

    service = Service(settings)
    door = UnixDoor(listener, service)
    try:
        await unless_signalled(asyncio.create_task(load_and_serve()))
    finally:
        door.stop_accepting()
        await unless_signalled(asyncio.create_task(service.drain()))
        door.close()  # a stream that is cut off here resumes on the next daemon
        await service.stop()


def main() -> int:
    die_with_parent(signal.SIGTERM)
    try:
        settings = load_settings(sys.argv[1:], os.environ)
    except SettingsError as error:
        print(f"laneway serve: {error}", file=sys.stderr)
        return _EXIT_BAD_SETTINGS
    logging.basicConfig(
        level=settings.log_level.upper(), format="%(asctime)s %(levelname)s %(name)s: %(message)s"
    )
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        with claim(
            Path(settings.socket).expanduser() if settings.socket else defaults.socket_to_serve()
        ) as listener:
            uvloop.run(_serve(settings, listener))
    except Error as error:
        log.error("%s", error)
        return _EXIT_FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main())
