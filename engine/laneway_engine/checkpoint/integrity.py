"""A packed file is checked against its digest whenever it may have changed since the last check.

A small file beside it holds its stamp as of that check, so a warm start reads no weights.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from laneway_engine.checkpoint.packed import PackedWeights, content_digest
from laneway_engine.contract import LoadError

_STAMP_VERSION = 1
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# A file system reports a bad sector as EIO, and a failed checksum as EBADMSG or EUCLEAN.
_MISSING_OR_DAMAGED = (errno.ENOENT, errno.ENOTDIR, errno.EIO, errno.EBADMSG, errno.EUCLEAN)


def is_intact(path: Path) -> bool:
    """Return whether a packed file is there, in this release's format, and as it was written.

    Raise OSError if it cannot be checked for a cause that is no damage, such as its permissions.
    """
    try:
        return _matches_digest(path)
    except LoadError:
        return False
    except OSError as error:
        if error.errno in _MISSING_OR_DAMAGED:
            return False
        raise


def _matches_digest(path: Path) -> bool:
    """Return whether a packed file's stamp is current, or else its contents have their digest."""
    with path.open("rb") as file:
        stamp = _stamp(os.fstat(file.fileno()))
        with suppress(OSError):
            if _stamp_path(path).read_bytes() == stamp:
                return True
        weights = PackedWeights(file)
        if content_digest(file.fileno(), weights.layout).hex() == weights.digest:
            _store_stamp(path, stamp)
            return True
    return False


def record_intact(path: Path) -> None:
    """Record that the packed file which was just written at `path` needs no check."""
    _store_stamp(path, _stamp(path.stat()))


def _stamp(status: os.stat_result) -> bytes:
    """Return a line that changes whenever a file's contents may have.

    Every write moves the change time, which no program can set back. A fault of the disk moves
    nothing, so the line also names the boot: the first start after one reads the disk anyway.
    """
    boot = ""
    with suppress(OSError):  # a sandbox may hide it
        boot = _BOOT_ID.read_text().strip()
    fields = (_STAMP_VERSION, boot, status.st_ino, status.st_size, status.st_ctime_ns)
    return " ".join(map(str, fields)).encode() + b"\n"


def _stamp_path(path: Path) -> Path:
    """Return the path of the file that holds a packed file's stamp."""
    return path.with_suffix(".checked")


def _store_stamp(path: Path, stamp: bytes) -> None:
    """Write a packed file's stamp. In a read-only cache, the file is checked at every start."""
    with suppress(OSError):
        _stamp_path(path).write_bytes(stamp)
