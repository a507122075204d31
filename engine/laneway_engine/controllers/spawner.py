"""The spawner forks a process for each task.

That process starts with its imports done, and holds no other request's data.
"""

import mmap
import os
import signal
import socket
import traceback
from collections.abc import Iterator
from contextlib import suppress

from laneway_abi.processes.children import die_with
from laneway_abi.processes.controllers import BuildTrie, Compile, Failure, Order, Start, Written
from laneway_abi.protocol.frames import typed_reader
from laneway_abi.protocol.wire import Wire
from laneway_abi.shared_memory.regions import Region
from laneway_abi.shared_memory.rings import RingWriter
from laneway_abi.versions import WORKER_PROTOCOL
from laneway_engine.controllers.compiling import compile_module
from laneway_engine.controllers.fault import ControllerFault
from laneway_engine.controllers.runner import GuestRunner
from laneway_engine.controllers.trie import Trie, build_trie

_read_order = typed_reader(Order)


def serve(fd: int) -> None:
    """Fork a controller process for each socket that the daemon sends, until it closes `fd`.

    Each child does the one task that arrives on its socket, and exits. This process starts no
    thread, so it is safe to fork.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    wire, parent = Wire(socket.socket(fileno=fd)), os.getpid()
    for fields in wire:
        with socket.socket(fileno=wire.take_fd()) as channel:
            if os.fork():
                continue
            try:
                die_with(parent)
                wire.close()
                with suppress(ConnectionError, EOFError, StopIteration):  # the daemon has let go
                    _perform_task(Wire(channel), fields["protocol"])
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)


def _perform_task(wire: Wire, protocol: int) -> None:
    """Carry out the daemon's first message to a child: `Compile`, `BuildTrie` or `Start`.

    `Start` runs a request's controller to its end. A ControllerFault is sent as a `Failure`, and
    ends the process.
    """

    def give_up(reason: str) -> None:
        """Report a failure to the daemon, and end this process at once."""
        wire.send(Failure(reason))
        os._exit(0)

    orders: Iterator[Order] = map(_read_order, wire)
    try:
        if protocol != WORKER_PROTOCOL:
            raise ControllerFault("Laneway was upgraded under the running daemon; restart it")
        match next(orders):
            case Compile(wasm, limits):
                _write_result(wire, compile_module(wasm, limits, give_up))
            case BuildTrie(token_bytes, eos_token):
                _write_result(wire, build_trie(token_bytes, eos_token))
            case Start() as start:
                code, trie = _map_file(wire.take_fd()), _map_file(wire.take_fd())
                masks = RingWriter(start.masks, Region.shared(wire.take_fd(), writable=True))
                GuestRunner(start, code[:], Trie(trie), masks, wire, orders).run()
    except ControllerFault as fault:
        give_up(str(fault))


def _map_file(fd: int) -> mmap.mmap:
    """Map a whole file into memory, read-only."""
    return mmap.mmap(fd, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)


def _write_result(wire: Wire, data: bytes) -> None:
    """Write data to the file descriptor that the daemon sent, and reply with `Written`."""
    with os.fdopen(wire.take_fd(), "wb") as file:
        file.write(data)
    wire.send(Written())
