"""How the packer is run, and what it prints."""

from pathlib import Path

import msgspec
from msgspec import Struct

from laneway_abi.errors import Unavailable
from laneway_abi.processes import describe_exit, module_command


class PackedModel(Struct, frozen=True):
    folder: str
    weights_file: str
    vocabulary: int
    context: int


def packer_command(model: str, weights: str, cache_dir: Path) -> list[str]:
    return module_command("laneway_engine.checkpoint", model, weights, str(cache_dir))


def read_packer_output(status: int, output: bytes) -> PackedModel:
    """It prints a PackedModel as JSON, or else the reason why not."""
    if status:
        raise Unavailable(
            output.decode(errors="replace").strip() or f"the packer {describe_exit(status)}"
        )
    return msgspec.json.decode(output, type=PackedModel)
