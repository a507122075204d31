"""A worker takes one Load message from the daemon, and then runs plans until the end."""

import logging
import os
import socket
import time
from typing import BinaryIO

import msgspec

from laneway_abi.processes.plans import (
    Load,
    Loaded,
    LoadFailed,
    LogLine,
    Plan,
    RingRefused,
    WorkerOrder,
)
from laneway_abi.protocol.frames import encode, typed_reader
from laneway_abi.protocol.wire import Wire
from laneway_abi.shared_memory.regions import Region
from laneway_abi.shared_memory.rings import RingError, RingReader, RingWriter
from laneway_abi.shared_memory.signals import Signals
from laneway_abi.versions import WORKER_PROTOCOL
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import Engine, LoadError
from laneway_engine.hooks.factory import HookFactory
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.native import loading as native
from laneway_engine.native.copier import Copier
from laneway_engine.native.engine import NativeEngine
from laneway_engine.worker.drafting import load_draft_model
from laneway_engine.worker.pacer import Pacer
from laneway_engine.worker.ticks import Worker, measure_step_s

log = logging.getLogger(__name__)

_read_order = typed_reader(WorkerOrder)


class _LogToDaemon(logging.Handler):
    """This logging handler sends each of a worker's records to the daemon, as a `LogLine`."""

    def __init__(self, wire: Wire) -> None:
        super().__init__()
        self._wire = wire

    def emit(self, record: logging.LogRecord) -> None:
        """Send a log record to the daemon."""
        self._wire.send(LogLine(record.levelno, self.format(record)))


def load_engine(weights: BinaryIO, load: Load, family: KernelFamily) -> tuple[Engine, str]:
    """Build the native or llama.cpp engine, and return it with a description for the log."""
    if load.model.engine == "native":
        return native.load_engine(PackedWeights(weights, load.model.context), load, family)
    from laneway_engine.llamacpp import loading  # it needs an extra

    return loading.load_engine(load)


def _load_worker(wire: Wire, load: Load, confined: bool) -> Worker:
    """Map the rings, load the engine, send `Loaded` to the daemon, and return the `Worker`."""

    def next_region(writable: bool) -> Region:
        """Map the shared memory of the next file descriptor that the daemon has sent."""
        fd = wire.take_fd()
        try:
            return Region.shared(fd, writable=writable)
        finally:
            os.close(fd)

    began = time.monotonic()
    token_in = RingReader(load.token_in, next_region(writable=False))
    token_out = RingWriter(load.token_out, next_region(writable=True))
    signals = Signals(next_region(writable=False))
    family, cpus = KernelFamily(load.model.kernels), os.sched_getaffinity(0)
    with os.fdopen(wire.take_fd(), "rb") as weights_file:
        engine, description = load_engine(weights_file, load, family)
    floor_s, draft_model = measure_step_s(engine), None
    if load.copies:
        assert isinstance(engine, NativeEngine)
        Copier(engine.sequences, Wire(socket.socket(fileno=wire.take_fd()))).start()
    pacer = Pacer(engine.info.attention_parity, load.prefill_chunk, floor_s)
    if load.drafts:
        pinned = os.sched_getaffinity(0)  # by llama.cpp, and new threads would inherit that
        os.sched_setaffinity(0, cpus)
        with os.fdopen(wire.take_fd(), "rb") as draft_file:
            draft_model = load_draft_model(draft_file, load, engine, floor_s, family)
        os.sched_setaffinity(0, pinned)
    speculate = load.speculate and engine.info.can_undo
    log.info("loaded %s in %.2f s", description, time.monotonic() - began)
    wire.send(Loaded(engine.info, confined))
    return Worker(
        engine,
        family,
        pacer,
        signals,
        token_in,
        token_out,
        next_region,
        HookFactory(engine.info.vocabulary, speculate=speculate, draft_model=draft_model),
        wire.flush,
        lambda: map(_read_order, wire.receive_ready()),
    )


def _load_and_run(wire: Wire, confined: bool) -> int:
    """Load the model, run each plan until the socket closes, and return the exit status 0.

    If the model cannot be loaded, send `LoadFailed` and return 1.
    """
    messages = iter(wire)
    if (first := next(messages, None)) is None:
        return 0
    try:
        if first.get("protocol") != WORKER_PROTOCOL:
            raise LoadError("Laneway was upgraded under the running daemon; restart it")
        worker = _load_worker(wire, msgspec.convert(first, Load), confined)
    except LoadError as error:
        wire.send(LoadFailed(str(error)))
        return 1
    for order in map(_read_order, messages):
        if isinstance(order, Plan):
            for event in worker.tick(order):
                wire.queue(encode(event))
            wire.flush()
        else:
            worker.pass_to_hook(order)
    return 0


def serve(fd: int, confined: bool) -> int:
    """Run a worker: load a model and carry out the daemon's plans, from the socket `fd`.

    Return the exit status, which is 0 when the daemon closes the socket and 1 after a failure.
    `confined` tells the daemon whether this process has confined itself.
    """
    wire = Wire(socket.socket(fileno=fd))
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_LogToDaemon(wire)])
    logging.captureWarnings(True)
    try:
        return _load_and_run(wire, confined)
    except (ConnectionError, EOFError):
        return 0
    except Exception as error:
        if isinstance(error, RingError):
            wire.send(RingRefused())
        log.exception("the worker failed")
        return 1
