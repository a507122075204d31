"""The daemon runs the packer to download and convert a model, if that has not been done."""

import asyncio
import subprocess
from pathlib import Path

import msgspec

from laneway_abi import defaults
from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.children import child_environment
from laneway_abi.processes.packer import (
    KIND,
    PackedModel,
    checked_output,
    packer_command,
    read_packer_output,
)
from laneway_abi.protocol.records import ModelKind
from laneway_daemon.machine import Machine
from laneway_daemon.settings import Settings


class Packer:
    """This runs the process that downloads a model and converts its weights, if that is needed.

    The process starts on construction, which needs no event loop. Await `result` for its outcome.
    """

    def __init__(self, settings: Settings, model: ModelSpec, *flags: str) -> None:
        cache_dir = Path(settings.cache_dir) if settings.cache_dir else defaults.cache_dir()
        memory_bytes = min(Machine().total_bytes(), settings.memory_bytes)
        if model.uses_gpu:
            memory_bytes = 0  # the GPU's memory is llama.cpp's to judge
        self._process = subprocess.Popen(
            packer_command(model, cache_dir, memory_bytes, *flags),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=child_environment(),
            start_new_session=True,
        )

    async def result(self) -> PackedModel:
        """Wait for the packer process to exit, and return the `PackedModel` that it printed.

        Raise Unavailable if it failed. Cancelling the wait kills the process.
        """
        return read_packer_output(*await self.output())

    async def output(self) -> tuple[int, bytes]:
        """Wait for the packer process to exit, and return its status and what it printed."""
        try:
            output, _ = await asyncio.to_thread(self._process.communicate)
        finally:
            self._process.kill()  # if the wait was cancelled
        return self._process.returncode, output


async def read_kind(settings: Settings, model: ModelSpec) -> ModelKind:
    """Have a packer find out which kind of request a model takes, or raise Unavailable."""
    printed = checked_output(*await Packer(settings, model, KIND).output())
    kind: ModelKind = msgspec.json.decode(printed, type=ModelKind)
    return kind
