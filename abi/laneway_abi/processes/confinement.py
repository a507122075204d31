"""A confined process has no network, writes no file, and reads only its code and its model.

A process must confine itself before it starts any thread, since the kernel restricts only the
calling thread and those that it starts later. So this module imports nothing but the standard
library.
"""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import laneway_abi

# Landlock's calls, on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 1, 1 << 2, 1 << 3
_FILE_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 5: 16}  # how many there are
_SCOPES_VERSION, _SIGNALS_AND_ABSTRACT_SOCKETS = 6, 0b11
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_FILTER = 22, 38, 2
# An audit architecture, and its socket, socketpair, truncate, chmod and chown calls.
_FORBIDDEN_CALLS = {
    "x86_64": (0xC000003E, (41, 53, 76, 90, 91, 268, 92, 93, 94, 260)),
    "aarch64": (0xC00000B7, (198, 199, 45, 52, 53, 54, 55)),
}
_FORBIDDEN_EVERYWHERE = (425, 452)  # io_uring_setup, since a ring can open a socket, and fchmodat2
_X32_CALLS = 0x40000000
_SYSTEM_PATHS = (
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/etc/ld.so.cache",
    "/proc/self",
    "/sys",
)

_libc = ctypes.CDLL(None)


def confine(own_paths: Iterable[str]) -> bool:
    """Forbid this process to open sockets, write files, or read more than code and `own_paths`.

    Return whether both Landlock and seccomp took hold. System libraries, `/sys` and `/proc/self`
    stay readable, and open descriptors keep working. Call this before starting any thread.
    """
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return all([_restrict_files(_readable_paths(own_paths)), _forbid_calls()])


def _readable_paths(own_paths: Iterable[str]) -> Iterator[str]:
    """Yield every path that a confined process may read, from Python's own to `own_paths`."""
    yield from (*_SYSTEM_PATHS, *sys.path, *laneway_abi.__path__, *own_paths)
    yield f"{sys.base_prefix}/lib"
    yield from os.environ.get("LD_LIBRARY_PATH", "").split(":")


def _syscall(number: int, *arguments: int | bytes | None) -> int:
    """Make a Linux system call by its number, and return its result."""
    words = (ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments))
    return int(_libc.syscall(*words))


def _restrict_files(readable: Iterable[str]) -> bool:
    """Use Landlock to allow only reading these paths and using /dev/null. Return if it worked."""
    if (version := _syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)) < 1:
        return False
    rights = max(count for since, count in _FILE_RIGHTS_BY_VERSION.items() if since <= version)
    scopes = _SIGNALS_AND_ABSTRACT_SOCKETS if version >= _SCOPES_VERSION else 0
    handled = struct.pack("=3Q", (1 << rights) - 1, 0, scopes)
    if (ruleset := _syscall(_CREATE_RULESET, handled, len(handled), 0)) < 0:
        return False
    for path in filter(None, [os.devnull, *readable]):
        with suppress(OSError):  # not every system has every one
            allowed = _READ_FILE | (_READ_DIR if Path(path).is_dir() else 0)
            allowed |= _WRITE_FILE if path == os.devnull else 0
            fd = os.open(path, os.O_PATH)
            _syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed, fd), 0)
            os.close(fd)
    restricted = _syscall(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return restricted


def _forbid_calls() -> bool:
    """Use seccomp to forbid new sockets, io_uring, truncate, chmod and chown.

    Return whether that worked. Landlock does not cover these system calls on many kernels.
    """
    if os.uname().machine not in _FORBIDDEN_CALLS:
        return False
    architecture, own_calls = _FORBIDDEN_CALLS[os.uname().machine]
    calls = (*own_calls, *_FORBIDDEN_EVERYWHERE)
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    program = [  # a jump counts the instructions that it skips, and each leads to the last
        (load, 0, 0, 4),
        (if_equal, 0, len(calls) + 3, architecture),
        (load, 0, 0, 0),
        (if_at_least, len(calls) + 1, 0, _X32_CALLS),
        *((if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)),
        (answer, 0, 0, 0x7FFF0000),  # allow
        (answer, 0, 0, 0x00050000 | errno.EACCES),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return bool(_libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_FILTER), header) == 0)
