"""A loaded model's weight files are held open, so that all its processes get the same ones.

A file that is then deleted or replaced goes on being served, also by a restarted process. Holding
a file does not protect it from being overwritten in place, so that is watched for.
"""

import os
from contextlib import ExitStack
from pathlib import Path

from laneway_abi.errors import Unavailable
from laneway_abi.processes.packer import PackedModel


class WeightFiles:
    """This holds a loaded model's weight files open, for its child processes to inherit.

    They are one file of packed weights, or all the parts of a GGUF. A restarted process thus gets
    the same files, even if they have been deleted or replaced on disk.
    """

    def __init__(self, packed: PackedModel) -> None:
        with ExitStack() as stack:
            files = [stack.enter_context(Path(path).open("rb")) for path in packed.weights_files]
            self.fds = [file.fileno() for file in files]
            self.gguf_fds = [] if packed.folder else self.fds
            self._paths, self._stamps = packed.weights_files, list(map(_stamp, self.gguf_fds))
            self.close = stack.pop_all().close

    @property
    def gguf_paths(self) -> list[str]:
        """Return the paths by which a child that inherits `gguf_fds` can open those files."""
        return [f"/proc/self/fd/{fd}" for fd in self.gguf_fds]

    def check_unchanged(self) -> None:
        """Raise Unavailable if any part of a GGUF has been written to since it was opened."""
        for path, fd, stamp in zip(self._paths, self.gguf_fds, self._stamps, strict=False):
            if _stamp(fd) != stamp:
                raise Unavailable(
                    f"{path} was overwritten while it was being served; it is loaded anew once "
                    "its open requests have ended"
                )


def _stamp(fd: int) -> tuple[int, int]:
    """Return an open file's size in bytes, and its modification time in nanoseconds."""
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns
