"""Runs the packer, which downloads and converts a model if that has not been done."""

import asyncio
from contextlib import suppress
from pathlib import Path

from laneway_abi.packer import PackedModel, packer_command, read_packer_output
from laneway_abi.plans import WeightType
from laneway_abi.processes import child_environment


async def pack(model: str, weights: WeightType, cache_dir: Path) -> PackedModel:
    packer = await asyncio.create_subprocess_exec(
        *packer_command(model, weights, cache_dir),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        env=child_environment(),
        start_new_session=True,
    )
    try:
        output, _ = await packer.communicate()
    finally:
        with suppress(ProcessLookupError):
            packer.kill()
    return read_packer_output(await packer.wait(), output)
