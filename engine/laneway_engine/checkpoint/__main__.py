"""The packer: a short-lived process that downloads and packs a model, so a worker only reads.

usage: python -m laneway_engine.checkpoint MODEL WEIGHTS CACHE_DIR

It prints a PackedModel as JSON, or the reason why not and exits 1. Progress goes to standard error.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from laneway_abi.packer import PackedModel
from laneway_abi.plans import WeightType
from laneway_abi.processes import die_with_parent
from laneway_engine.checkpoint.convert import Progress, ensure_packed
from laneway_engine.checkpoint.hub import locate
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import LoadError


@contextmanager
def _progress_bar(title: str) -> Iterator[Progress]:
    """Shows and imports nothing until there is work, which a warm start has none of."""
    bar = None

    def report(done: int, total: int) -> None:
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


def main(model: str, weights: str, cache_dir: str) -> int:
    die_with_parent()
    try:
        folder = locate(model)
        with _progress_bar(f"Packing as {weights}") as progress:
            path = ensure_packed(
                folder, msgspec.convert(weights, WeightType), Path(cache_dir), progress
            )
        graph = PackedWeights.open(path).layout.graph
    except (LoadError, OSError) as error:
        print(error)
        return 1
    packed = PackedModel(str(folder), str(path.resolve()), graph.vocabulary, graph.context)
    print(msgspec.json.encode(packed).decode())
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
