"""The daemon runs the packer for all work on a model's files, such as downloading and packing."""

import asyncio
import json
import os
import subprocess
from collections.abc import Callable
from typing import Any

import msgspec

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.children import child_environment
from laneway_abi.processes.packer import (
    PACKER_COMMAND,
    Folders,
    PackedModel,
    PackerTask,
    Prepare,
    read_packer_output,
)
from laneway_abi.protocol.answers import Progress
from laneway_daemon.machine import Machine
from laneway_daemon.settings import Settings

PROCESS_BYTES = 100 * 2**20  # for each of a model's workers, and again for its text process


def folders_of(settings: Settings) -> Folders:
    """Return the folders that a daemon's packers work in."""
    return Folders(str(settings.cache_path), settings.extra_hub_cache)


def prepare_task(settings: Settings, model: ModelSpec, **fields: Any) -> Prepare:
    """Return the task of preparing a model within the daemon's memory, with more `fields`."""
    memory_bytes = min(Machine().total_bytes(), settings.memory_bytes)
    if model.uses_gpu:
        memory_bytes = 0  # the GPU's memory is llama.cpp's to judge
    process_bytes = (settings.workers + 1) * PROCESS_BYTES
    return Prepare(folders_of(settings), model, memory_bytes, process_bytes, **fields)


class Packer:
    """This runs the process that performs one `PackerTask`, perhaps with a token for the hub.

    The process starts on construction, which needs no event loop. Await `result` for its outcome.
    """

    def __init__(self, task: PackerTask, token: str | None = None) -> None:
        with open(os.memfd_create("task"), "w+") as written:  # noqa: PTH123  (it is a descriptor)
            json.dump(msgspec.to_builtins(task), written)
            written.seek(0)
            self._process = subprocess.Popen(
                PACKER_COMMAND,
                stdin=written,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if isinstance(task, Prepare) and task.reports else None,
                env=child_environment() | ({"HF_TOKEN": token} if token else {}),
                start_new_session=True,
            )

    async def result(
        self, kind: Any = PackedModel, report: Callable[[Progress], None] = lambda progress: None
    ) -> Any:
        """Wait for the process to exit, and return its outcome as a `kind`.

        `report` gets the progress and the remarks of a task that `reports`. Raise Unavailable if it
        failed. Cancelling the wait kills the process.
        """
        process, lines = self._process, list[bytes]()
        try:
            async with asyncio.TaskGroup() as readers:
                readers.create_task(_read_pipe(process.stdout, lines.append))
                if process.stderr:
                    await _read_pipe(process.stderr, lambda line: report(_as_progress(line)))
            await asyncio.to_thread(process.wait)
        finally:
            process.kill()  # if the wait was cancelled
            await asyncio.to_thread(process.wait)
        return read_packer_output(process.returncode, b"".join(lines), kind)


async def _read_pipe(pipe: Any, take_line: Callable[[bytes], None]) -> None:
    """Read a pipe to its end. No thread waits on it, since a download may take hours."""
    reader = asyncio.StreamReader(limit=2**30)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    try:
        async for line in reader:
            take_line(line)
    finally:
        transport.close()


def _as_progress(line: bytes) -> Progress:
    """Return a line of the packer's standard error as its progress, or else as a remark."""
    try:
        return msgspec.json.decode(line, type=Progress)
    except (msgspec.DecodeError, UnicodeError):
        return Progress(0, line.decode(errors="replace").rstrip()[:2000])
