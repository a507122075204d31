"""The packer is a short-lived process that downloads and packs a model, so a worker only reads.

usage: python -m laneway_engine.checkpoint MODEL_SPEC_JSON CACHE_DIR MEMORY_BYTES [--update]

It prints a PackedModel as JSON, or the reason why not and exits 1. Progress goes to standard error.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import msgspec

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.children import die_with_parent
from laneway_abi.processes.packer import GGUF_CONTEXT, UPDATE, PackedModel
from laneway_engine.checkpoint.cache import Progress, ensure_packed
from laneway_engine.checkpoint.gguf.files import locate_gguf
from laneway_engine.checkpoint.hub import locate
from laneway_engine.checkpoint.layout import Layout
from laneway_engine.checkpoint.revisions import RevisionRecord
from laneway_engine.checkpoint.tensors import SafetensorsCheckpoint
from laneway_engine.contract import LoadError


@contextmanager
def _progress_bar(title: str) -> Iterator[Progress]:
    """Yield a `report(done, total)` function that draws a progress bar on standard error.

    Nothing is shown or imported until its first call, which never comes if the model is already
    packed.
    """
    bar = None

    def report(done: int, total: int) -> None:
        """Show that `done` of `total` packing tasks are finished, creating the bar if need be."""
        nonlocal bar
        if bar is None:
            import rich.console
            import rich.progress

            bar = stack.enter_context(
                rich.progress.Progress(console=rich.console.Console(stderr=True))
            )
            bar.add_task(title, total=total)
        bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield report


def _check_size(memory_bytes: int, weights_bytes: int) -> None:
    """Raise LoadError if the weights need more than `memory_bytes`, unless that is 0."""
    if 0 < memory_bytes < weights_bytes:
        raise LoadError(
            f"it is too large for memory: its weights take {weights_bytes / 1e6:,.0f} MB, and the "
            f"daemon may use {memory_bytes / 1e6:,.0f} MB; choose a smaller model or weight type"
        )


def _prepare_model(
    model: ModelSpec, cache_dir: Path, memory_bytes: int, record: RevisionRecord, *, update: bool
) -> PackedModel:
    """Find or download a model, pack its weights unless it is a GGUF, and return its paths.

    Raise LoadError if the model is unusable, or its weights need more than a nonzero
    `memory_bytes`.
    """
    if model.chosen_engine == "llama.cpp":
        parts = locate_gguf(model.source, partial(_check_size, memory_bytes), record, update=update)
        size = sum(part.stat().st_size for part in parts)
        return PackedModel(None, list(map(str, parts)), size, GGUF_CONTEXT)

    def lay_out(folder: Path) -> Layout:
        """Return a checkpoint's packed `Layout`, or raise LoadError if it is too large."""
        layout = Layout.plan(SafetensorsCheckpoint(folder), model.weights)
        _check_size(memory_bytes, layout.resident_bytes)
        return layout

    folder = locate(model.source, lay_out, record, update=update)
    layout = lay_out(folder)
    with _progress_bar(f"Packing as {model.weights}") as progress:
        path = ensure_packed(SafetensorsCheckpoint(folder), model.weights, cache_dir, progress)
    return PackedModel(
        str(folder), [str(path.resolve())], layout.resident_bytes, layout.graph.context
    )


def main(spec: str, cache_dir: str, memory_bytes: str, *flags: str) -> int:
    """Run the packer: find or download the model in the JSON `spec`, and pack it if need be.

    Print a `PackedModel` as JSON and return 0, or print the reason for a failure and return 1.
    """
    die_with_parent()
    model, update = msgspec.convert(json.loads(spec), ModelSpec), UPDATE in flags
    record = RevisionRecord(Path(cache_dir), model.source)
    try:
        packed = _prepare_model(model, Path(cache_dir), int(memory_bytes), record, update=update)
        record.save(updating=update)  # last, so that a broken revision leaves the old one in use
    except (LoadError, OSError) as error:
        print(error)
        return 1
    print(msgspec.json.encode(packed).decode())
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
