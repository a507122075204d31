"""The packer shows its progress on standard error, as a bar or as lines for the daemon to relay."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from laneway_abi.protocol import answers

Progress = Callable[[int, int], None]  # it gets the bytes that are done, and their total

_NICENESS = 19  # at 15, a chat beside the packer is still a quarter slower
_REPORT_EVERY_S = 0.1


@dataclass(frozen=True)
class Stages:
    """This runs the long stages of the packer's work. Its fields are as in `Prepare`."""

    reports: bool = False
    yields_cpu: bool = False

    @contextmanager
    def stage(self, title: str) -> Iterator[Progress]:
        """Yield the function to which a stage gives its progress, first from the main thread.

        Nothing is shown or imported until its first call, which never comes if the work was done
        before. Threads that start after that call have the packer's lowered priority.
        """
        show: Progress | None = None

        def report(done: int, total: int) -> None:
            nonlocal show
            if not show:
                if self.yields_cpu:
                    _lower_priority()
                show = _lines(title) if self.reports else stack.enter_context(_bar(title))
            show(done, total)

        with ExitStack() as stack:
            yield report


def _lower_priority() -> None:
    """Let other work on the machine come before this thread and those that it starts."""
    os.setpriority(os.PRIO_PROCESS, 0, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
    # A desktop's Linux shares the CPU among sessions first, and the packer has one of its own.
    with suppress(OSError):
        if os.getsid(0) == os.getpid():
            Path("/proc/self/autogroup").write_text(str(_NICENESS))


def _lines(title: str) -> Progress:
    """Return a function that writes progress as lines of JSON, a few times a second."""
    next_s = 0.0

    def show(done: int, total: int) -> None:
        nonlocal next_s
        if (now_s := time.monotonic()) >= next_s or done == total:
            next_s = now_s + _REPORT_EVERY_S
            line = msgspec.json.encode(answers.Progress(0, title, done, total))
            os.write(sys.stderr.fileno(), line + b"\n")

    return show


@contextmanager
def _bar(title: str) -> Iterator[Progress]:
    """Yield a function that draws progress as a bar."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress as Bars

    with Bars(console=Console(stderr=True)) as bars:
        bar = bars.add_task(escape(title))
        yield lambda done, total: bars.update(bar, completed=done, total=total)
