"""A model has up to three text processes: for ordinary prompts, grammars and huge tasks."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

import msgspec

from laneway_abi.processes.packer import TEXT_FILES, PackedModel
from laneway_abi.protocol.options import Priority
from laneway_daemon.child import TEXT_PROCESS, ChildCommand
from laneway_daemon.text.messages import BuildGrammar, Setup, Task, TextFile, TextInfo
from laneway_daemon.text.process import T, TextProcess
from laneway_daemon.weight_files import WeightFiles

HUGE_BYTES = 2**16  # tokenizing less takes milliseconds


class TextService:
    """The daemon tokenizes, decodes and builds grammars for one model through this.

    It routes each task to one of three text processes: for ordinary tasks, for grammars, and for
    those over `HUGE_BYTES`. It keeps the tokenizer's files open, since a confined process cannot
    open them.
    """

    def __init__(self, timeout_s: float) -> None:
        self._processes = [TextProcess(timeout_s) for _ in range(3)]
        self._ordinary, self._grammars, self._huge = self._processes
        self._files = ExitStack()
        self._tasks: list[asyncio.Task[None]] = []

    def spawn(self) -> None:
        """Start the main text process ahead of `start`, so that its imports run now."""
        self._ordinary.spawn()

    async def start(self, packed: PackedModel, weights: WeightFiles) -> TextInfo:
        """Load the tokenizer and template in the main text process, and return its `TextInfo`.

        The processes for grammars and huge tasks start when they get their first task.
        """
        if packed.folder:
            paths = [path for name in TEXT_FILES if (path := Path(packed.folder, name)).exists()]
            files = [TextFile(path.name) for path in paths]
            fds = [self._files.enter_context(path.open("rb")).fileno() for path in paths]
        else:
            files = [TextFile(name, *extent) for name, extent in packed.text_extents.items()]
            fds = [weights.fds[0]] * len(files)
        origin = packed.folder or packed.gguf_files[0]
        setup = Setup(origin, files, weights.gguf_paths, packed.preset.chat_template)
        command = ChildCommand(TEXT_PROCESS, weights.gguf_paths, weights.gguf_fds)
        info = await self._ordinary.start(command, setup, fds)
        self._grammars.start_on_demand(self._ordinary)
        self._huge.start_on_demand(self._ordinary)
        self._tasks = [asyncio.create_task(process.run()) for process in self._processes]
        return info

    async def perform(self, task: Task, priority: Priority, kind: type[T]) -> T:
        """Run a task in the text process for its type and size, and return its result or raise.

        `kind` is the result's type, such as `Encoded`.
        """
        process = self._grammars if isinstance(task, BuildGrammar) else self._ordinary
        if len(msgspec.msgpack.encode(task)) > HUGE_BYTES:
            process = self._huge
        return await process.perform(task, priority, kind)

    async def stop(self) -> None:
        """Kill the text processes, and close the model's tokenizer and config files."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(process.stop() for process in self._processes))
        self._files.close()
