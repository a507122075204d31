"""The packer shows its progress on standard error."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from laneway_engine.checkpoint.cache import Progress


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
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
