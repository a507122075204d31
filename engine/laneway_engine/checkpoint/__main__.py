"""The packer is a short-lived process that downloads and packs a model, so a worker only reads.

usage: python -m laneway_engine.checkpoint MODEL_SPEC_JSON CACHE_DIR MEMORY_BYTES [FLAG]

It prints a PackedModel as JSON, or the reason why not and exits 1. Progress goes to standard error.
"""

import json
import sys
from pathlib import Path

import msgspec

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.children import die_with_parent
from laneway_abi.processes.packer import KIND, UPDATE
from laneway_engine.checkpoint.prepare import Preparation
from laneway_engine.contract import LoadError


def main(spec: str, cache_dir: str, memory_bytes: str, *flags: str) -> int:
    """Run the packer: find or download the model in the JSON `spec`, and pack it if need be.

    Print a `PackedModel` as JSON and return 0, or print the reason for a failure and return 1.
    With the flag KIND, only the model's kind is printed.
    """
    die_with_parent()
    model = msgspec.convert(json.loads(spec), ModelSpec)
    try:
        preparation = Preparation(model, Path(cache_dir), int(memory_bytes), UPDATE in flags)
        outcome = preparation.read_kind() if KIND in flags else preparation.run()
    except (LoadError, OSError) as error:
        print(error)
        return 1
    print(msgspec.json.encode(outcome).decode())
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
