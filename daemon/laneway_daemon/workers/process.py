"""The daemon follows each worker process from its start to its end, and kills one that hangs."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from laneway_abi.processes.plans import (
    AllowDraw,
    AttachMasks,
    EngineInfo,
    Load,
    Loaded,
    LoadFailed,
    LogLine,
    Plan,
    RingRefused,
    Stepped,
    TickEnded,
    WorkerEvent,
)
from laneway_abi.protocol.frames import Fields, typed_reader
from laneway_abi.shared_memory.references import RingShape
from laneway_abi.shared_memory.regions import Region, create_segment
from laneway_abi.shared_memory.rings import ring_bytes
from laneway_abi.shared_memory.signals import SIGNALS_BYTES
from laneway_daemon.child import Child, ChildCommand
from laneway_daemon.watchdog import Watchdog
from laneway_daemon.workers.rings import WorkerRings

_read_event = typed_reader(WorkerEvent)
_LOAD_TIMEOUT_FACTOR = 20  # a cold start reads all the weights from disk


class WorkerProcess:
    """This starts one worker's OS process, and holds the daemon's socket and rings to it.

    It sends plans, passes the events of ticks to `on_event`, and kills a worker that stays silent
    for `hang_timeout_s` during a tick. A `Supervisor` makes a new one for every restart.
    """

    def __init__(
        self,
        name: str,
        command: ChildCommand,
        cpus: list[int],
        hang_timeout_s: float,
        on_event: Callable[[Stepped | TickEnded | RingRefused], None],
    ) -> None:
        self.refusal: str | None = None  # why it said that it could not load
        self.ticking = False
        self.confined = False
        self.copier_socket: socket.socket | None = None  # if it has the disk cache
        self._log = logging.getLogger(name)
        self.hang_timeout_s = hang_timeout_s
        self._on_event = on_event
        self._gone = asyncio.Event()
        self._settled = asyncio.Event()  # loaded, or gone
        self._info: EngineInfo | None = None
        self._watchdog = Watchdog(hang_timeout_s, lambda: self.ticking, self._kill_as_hung)
        self._hung = False
        self._child = Child(command, self._on_frame, self._on_close)
        self.pid = self._child.pid
        with suppress(OSError):  # it is dead already, which `load` will find
            os.sched_setaffinity(self.pid, cpus)

    async def load(
        self,
        shapes: tuple[RingShape, RingShape],
        weights_fd: int,
        describe: Callable[[RingShape, RingShape], Load],
        draft_fds: Sequence[int] = (),
    ) -> EngineInfo | None:
        """Have the worker load the model, and return its `EngineInfo`, or None if it ended.

        A worker that takes too long is killed. Its rings' `shapes` must be new, so that no earlier
        worker's reference is valid in them, and `describe` makes the `Load` message from those.
        """
        with ExitStack() as stack:
            token_in, token_out, signals = (
                stack.enter_context(closing(create_segment(size)))
                for size in (*map(ring_bytes, shapes), SIGNALS_BYTES)
            )
            regions = [
                Region.shared(s.write_fd, writable=s is not token_out)
                for s in (token_in, token_out, signals)
            ]
            self.rings = WorkerRings(shapes, regions)
            fds = [token_in.read_fd, token_out.write_fd, signals.read_fd, weights_fd]
            if (load := describe(*shapes)).copies:
                self.copier_socket, theirs = socket.socketpair()
                fds.append(stack.enter_context(theirs).fileno())
            self._child.link.send(load, [*fds, *draft_fds])
        try:
            await asyncio.wait_for(self._settled.wait(), _LOAD_TIMEOUT_FACTOR * self.hang_timeout_s)
        except TimeoutError:
            self._kill_as_hung()
        return None if self._gone.is_set() else self._info

    def send(self, plan: Plan, fds: Sequence[int]) -> None:
        """Send the worker a plan, which starts a tick and the watch for a hang."""
        self._child.link.send(plan, fds)
        self.ticking = True
        self._watchdog.asked()

    def send_to_hook(self, order: AttachMasks | AllowDraw, fds: Sequence[int] = ()) -> None:
        """Send a lane its controller's ring of token masks, or the mask for its next token.

        Unlike a plan, this may be sent in the middle of a tick.
        """
        self._child.link.send(order, fds)

    async def gone(self) -> None:
        """Wait until the worker has closed its socket, by exiting or by being killed."""
        await self._gone.wait()

    def kill(self) -> None:
        """Send the worker SIGKILL, and close the link to it."""
        self._child.kill()

    async def reap(self) -> str:
        """Unmap the rings, wait for the process to end, and describe how it ended."""
        vars(self).pop("rings", None)  # unmaps the rings now, not at the next garbage collection
        if self.copier_socket:
            self.copier_socket.close()
        how = await self._child.reap()
        return "stopped answering and was killed" if self._hung else how

    def _kill_as_hung(self) -> None:
        """Kill a worker that has been silent for too long, and remember that as the cause."""
        self._hung = True
        self.kill()

    def _on_frame(self, fields: Fields) -> None:
        """Handle one event from the worker, and pass those about ticks on to the supervisor."""
        self._watchdog.heard()
        match event := _read_event(fields):
            case Stepped() | TickEnded():
                self.ticking = isinstance(event, Stepped)
                self._on_event(event)
            case LogLine(level, text):
                self._log.log(level, "%s", text)
            case RingRefused():
                self._on_event(event)
            case Loaded():
                self._info, self.confined = event.info, event.confined
                self._settled.set()
            case LoadFailed(reason):
                self.refusal = reason

    def _on_close(self) -> None:
        """Stop the watchdog, and wake whoever waits for the worker to load or to end."""
        self._watchdog.stop()
        self._gone.set()
        self._settled.set()
