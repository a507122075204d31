"""One request, from its arrival to its last answer. It is the front door's handle on it."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from laneway_abi.errors import Error, Unavailable
from laneway_abi.protocol.answers import Answer, Chunk, Failed, Finished
from laneway_abi.protocol.records import FinishReason, Resources, Usage
from laneway_daemon.backend import Caller, Sink
from laneway_daemon.serving.model import Model

log = logging.getLogger(__name__)


class Running(Protocol):
    def end(self, reason: FinishReason) -> None: ...
    def pause(self, paused: bool) -> None: ...
    def release_rows(self, count: int) -> None: ...


class Exchange:
    def __init__(self, request_id: int, caller: Caller, sink: Sink) -> None:
        self.id, self.caller, self.sink = request_id, caller, sink
        self.arrived_s = time.monotonic()
        self.stream: Running | None = None
        self.paused = False
        self.model: Model | None = None
        self._abort: Error | None = None

    def start(self, work: Coroutine[Any, Any, Answer], on_end: Callable[[Answer], None]) -> None:
        def conclude(task: asyncio.Task[Answer]) -> None:
            answer = self._last_answer(task)
            on_end(answer)
            self.sink(answer)

        self.task = asyncio.create_task(work)
        self.task.add_done_callback(conclude)

    def spell(self, token: int) -> bytes:
        assert self.model
        return self.model.spell(token)

    def cancel(self) -> None:
        if self.stream:
            self.stream.end("cancelled")
        else:
            self.task.cancel()

    def abort(self, error: Error) -> None:
        self._abort = error
        self.cancel()

    def pause(self, paused: bool) -> None:
        self.paused = paused
        if self.stream:
            self.stream.pause(paused)

    def release_rows(self, count: int) -> None:
        if self.stream:
            self.stream.release_rows(count)

    def _last_answer(self, task: asyncio.Task[Answer]) -> Answer:
        if self._abort:
            return Failed.from_error(self.id, self._abort)
        if task.cancelled():
            return Finished(self.id, Chunk(self.id, "", []), "cancelled", Usage(), Resources())
        if not (error := task.exception()):
            return task.result()
        if not isinstance(error, Error):
            log.error("a request met an internal error", exc_info=error)
            error = Unavailable("the daemon met an internal error; its log has the details")
        return Failed.from_error(self.id, error)
