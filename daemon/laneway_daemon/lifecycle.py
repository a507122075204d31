"""The daemon opens its doors, loads, serves until a signal, drains its requests, and stops."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from laneway_abi.errors import Error
from laneway_daemon.controllers.plugin import ControllerPlugin
from laneway_daemon.doors.keys import Key
from laneway_daemon.doors.listeners import Listeners
from laneway_daemon.doors.unix import UnixDoor
from laneway_daemon.library.claims import Claims
from laneway_daemon.library.plugin import LibraryPlugin
from laneway_daemon.library.reload import Reloader
from laneway_daemon.packer import Packer
from laneway_daemon.served import ServedModels
from laneway_daemon.serving.service import Service
from laneway_daemon.settings import Settings
from laneway_daemon.systemd import Notifier

log = logging.getLogger("laneway")


async def serve(
    served: ServedModels,
    read_settings: Callable[[], Settings],
    models_file: Path | None,
    listeners: Listeners,
    keys: list[Key],
    first: tuple[str, Packer] | None,
) -> None:
    """Run the daemon until it is signalled to stop, or raise if its first model fails to load.

    The first SIGTERM or SIGINT gives running requests `--drain-timeout` seconds to finish, and a
    second cuts that short. SIGHUP reloads, by `read_settings`. `first` is the name of a model to
    load at once, with the packer that is preparing it.
    """
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)

    async def until_signalled(work: Coroutine[Any, Any, None]) -> None:
        """Run `work` to its end, or cancel it when the next signal comes."""
        working, signalled = asyncio.create_task(work), asyncio.create_task(signals.get())
        await asyncio.wait([working, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        if working.cancel():
            await asyncio.wait([working])
        else:
            working.result()

    async def load_and_serve() -> None:
        """Wait for the model if one is preloading, announce readiness, and then wait for ever."""
        if loading and isinstance(failure := await loading, Error):
            raise failure
        await asyncio.to_thread(served.store_default)
        claims.renew_soon()
        log.info("listening on %s", listeners)
        notifier.ready()
        await asyncio.Future()

    settings, notifier, service = served.settings, Notifier(), Service(served)
    claims = Claims(served, models_file)
    reloader = Reloader(read_settings, service, keys, claims)
    service.plugins += [ControllerPlugin(settings), LibraryPlugin(service, reloader, claims)]
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.on_signal)
    notifier.loading()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(service.stop)
        loading = service.preload(*first) if first else None
        service.downloads.start(service.models)
        if listeners.http:
            from laneway_daemon.doors.http.server import HttpDoor  # aiohttp is slow to import

            http = HttpDoor(settings, keys, service)
            stack.push_async_callback(http.close)
            await http.open([listener.dup() for listener in listeners.http])
        stack.callback(service.abort)  # socket clients have been cut off by then, and will resume
        for listener in listeners.unix:
            stack.callback(UnixDoor(listener, service).close)
        try:
            await until_signalled(load_and_serve())
        finally:
            notifier.stopping(settings.drain_timeout)
            await until_signalled(service.drain())
