"""Runs the packer, which downloads and converts a model if that has not been done."""

import asyncio
import subprocess
from pathlib import Path

from laneway_abi import defaults
from laneway_abi.packer import PackedModel, packer_command, read_packer_output
from laneway_abi.processes import child_environment
from laneway_daemon.settings import Settings


class Packer:
    """It starts at once, and needs no event loop until its result is wanted."""

    def __init__(self, settings: Settings) -> None:
        cache_dir = Path(settings.cache_dir) if settings.cache_dir else defaults.cache_dir()
        self._process = subprocess.Popen(
            packer_command(settings.model, settings.weights, cache_dir),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=child_environment(),
            start_new_session=True,
        )

    async def result(self) -> PackedModel:
        try:
            output, _ = await asyncio.to_thread(self._process.communicate)
        finally:
            self._process.kill()  # if the wait was cancelled
        return read_packer_output(self._process.returncode, output)
