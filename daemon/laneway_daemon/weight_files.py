"""A loaded model's weight files are held open, so that all its processes get the same ones.

A file that is then deleted or replaced goes on being served, also by a restarted process. Holding
a file does not protect it from being overwritten in place, so that is watched for. A shared
lock tells `laneway rm` and `laneway prune`, of any daemon, that the file is in use.
"""

import fcntl
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from laneway_abi.errors import Unavailable
from laneway_abi.processes.packer import PackedModel
from laneway_daemon.overwrites import OverwriteWatch


class WeightFiles:
    """This holds a loaded model's weight files open for its child processes, and watches them.

    `fds` are the files that workers map: one of packed weights, or for llama.cpp all the parts of a
    GGUF. A GGUF that was packed is watched too, though no process reads it again.
    """

    def __init__(self, packed: PackedModel) -> None:
        native = packed.choice.engine == "native"
        with ExitStack() as stack:
            mapped, sources = (
                {stack.enter_context(Path(path).open("rb")).fileno(): path for path in paths}
                for paths in (packed.weights_files, packed.gguf_files if native else [])
            )
            for fd in (*mapped, *sources):
                with suppress(OSError):
                    fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            self._mapped = stack.enter_context(closing(OverwriteWatch(mapped)))
            self._sources = stack.enter_context(closing(OverwriteWatch(sources)))
            self.fds = list(mapped)
            self.gguf_fds = [] if native else self.fds
            self.close = stack.pop_all().close

    @property
    def gguf_paths(self) -> list[str]:
        """Return the paths by which a child that inherits `gguf_fds` can open those files."""
        return [f"/proc/self/fd/{fd}" for fd in self.gguf_fds]

    def check_intact(self) -> None:
        """Raise Unavailable if a file that workers map has been written to since it was opened.

        Nothing that a worker has computed since then can be trusted.
        """
        _check_watch(self._mapped)

    def check_current(self) -> None:
        """Raise Unavailable if a mapped file, or the GGUF that it is from, has been written to."""
        _check_watch(self._mapped)
        _check_watch(self._sources)


def _check_watch(watch: OverwriteWatch) -> None:
    """Raise Unavailable, naming the file, if a watch has seen a write."""
    if path := watch.overwritten():
        raise Unavailable(
            f"{path} was overwritten while it was being served; the model is loaded anew once its "
            "open requests have ended, so send the request again"
        )
