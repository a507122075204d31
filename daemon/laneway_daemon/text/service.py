"""The text processes: one for ordinary prompts, and one that huge prompts can keep busy."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

import msgspec

from laneway_abi.options import Priority
from laneway_daemon.text.messages import FILE_NAMES, Setup, Task, TextInfo
from laneway_daemon.text.process import T, TextProcess

_HUGE_BYTES = 2**16  # tokenizing less takes milliseconds


class TextService:
    """It keeps the model's files open, since a confined process can open none."""

    def __init__(self, timeout_s: float) -> None:
        self._ordinary, self._huge = TextProcess(timeout_s), TextProcess(timeout_s)
        self._files = ExitStack()
        self._tasks: list[asyncio.Task[None]] = []

    def spawn(self) -> None:
        self._ordinary.spawn()

    async def start(self, folder: Path) -> TextInfo:
        names = [name for name in FILE_NAMES if (folder / name).exists()]
        fds = [self._files.enter_context((folder / name).open("rb")).fileno() for name in names]
        info = await self._ordinary.start(Setup(str(folder), names), fds)
        self._huge.start_later(self._ordinary)
        self._tasks = [
            asyncio.create_task(process.run()) for process in (self._ordinary, self._huge)
        ]
        return info

    async def perform(self, task: Task, priority: Priority, kind: type[T]) -> T:
        huge = len(msgspec.msgpack.encode(task)) > _HUGE_BYTES
        return await (self._huge if huge else self._ordinary).perform(task, priority, kind)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(self._ordinary.stop(), self._huge.stop())
        self._files.close()
