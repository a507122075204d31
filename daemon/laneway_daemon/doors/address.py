"""A daemon claims its socket's path, so that it takes over a stale socket and never a live one."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from laneway_abi.errors import Unavailable


@contextmanager
def claim(path: Path, mode: int) -> Iterator[socket.socket]:
    """Lock a Unix socket's path and yield a socket listening there, with permissions `mode`.

    A stale socket is replaced; a live one, or any other failure, raises Unavailable. The lock dies
    with its process. Its file, PATH.lock, stays, or two daemons could lock two different files.
    """
    with ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o755 if mode & 0o077 else 0o700, parents=True, exist_ok=True)
            lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.is_socket():
                _refuse_if_served(path)
                path.unlink()
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(mode)  # nobody can connect before `listen`
            listener.listen(socket.SOMAXCONN)
        except BlockingIOError:
            raise Unavailable(
                f"another daemon is serving {path}; stop it, or choose another --socket"
            ) from None
        except OSError as error:
            raise Unavailable(
                f"cannot listen on {path}: {error}; choose another --socket"
            ) from None
        yield listener


def _refuse_if_served(path: Path) -> None:
    """Raise BlockingIOError if some program is listening on the socket.

    That finds a program that holds no lock, or whose lock file was deleted.
    """
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return
    raise BlockingIOError
