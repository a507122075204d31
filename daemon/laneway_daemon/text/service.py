"""The text processes: one for ordinary prompts, one for grammars, and one for whatever is huge."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

import msgspec

from laneway_abi.processes.packer import TEXT_FILES, PackedModel
from laneway_abi.protocol.options import Priority
from laneway_daemon.text.messages import BuildGrammar, Setup, Task, TextInfo
from laneway_daemon.text.process import T, TextProcess

_HUGE_BYTES = 2**16  # tokenizing less takes milliseconds


class TextService:
    """It keeps a folder's files open, since a confined process cannot open them."""

    def __init__(self, timeout_s: float) -> None:
        self._processes = [TextProcess(timeout_s) for _ in range(3)]
        self._ordinary, self._grammars, self._huge = self._processes
        self._files = ExitStack()
        self._tasks: list[asyncio.Task[None]] = []

    def spawn(self) -> None:
        self._ordinary.spawn()

    async def start(self, model: PackedModel) -> TextInfo:
        setup, fds = Setup(model.weights_files[0], None), []
        if folder := model.folder:
            paths = [path for name in TEXT_FILES if (path := Path(folder, name)).exists()]
            fds = [self._files.enter_context(path.open("rb")).fileno() for path in paths]
            setup = Setup(folder, [path.name for path in paths])
        info = await self._ordinary.start(setup, fds, model.gguf_files)
        self._grammars.start_later(self._ordinary)
        self._huge.start_later(self._ordinary)
        self._tasks = [asyncio.create_task(process.run()) for process in self._processes]
        return info

    async def perform(self, task: Task, priority: Priority, kind: type[T]) -> T:
        process = self._grammars if isinstance(task, BuildGrammar) else self._ordinary
        if len(msgspec.msgpack.encode(task)) > _HUGE_BYTES:
            process = self._huge
        return await process.perform(task, priority, kind)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(process.stop() for process in self._processes))
        self._files.close()
