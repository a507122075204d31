"""How much of the machine this process may use, under its affinity and its cgroups' limits."""

import ctypes
import mmap
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from laneway_abi.protocol.records import WorkerUse

_libc = ctypes.CDLL(None)


class Machine:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def cores(self) -> list[list[int]]:
        """Return the CPUs that this process may use, grouped by core and in order of socket."""
        cores: dict[tuple[int, int], list[int]] = {}
        for cpu in sorted(os.sched_getaffinity(0)):
            cores.setdefault(self._socket_and_core(cpu), []).append(cpu)
        return [cores[key] for key in sorted(cores)]

    def usable_cpus(self) -> int:
        """A quota is rounded down: a throttled thread would hold up all the others."""
        count = len(os.sched_getaffinity(0))
        for group in self._cgroups("cpu"):
            quota = _words(group / "cpu.max") or (
                _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
            )
            if quota and quota[0].isdigit():
                count = min(count, max(1, int(quota[0]) // int(quota[1])))
        return count

    def total_bytes(self) -> int:
        return min([self._meminfo("MemTotal:"), *(limit for limit, _ in self._memory_limits())])

    def available_bytes(self) -> int:
        """Mapped files count as available, since the kernel can drop their pages."""
        left = (max(0, limit - used) for limit, used in self._memory_limits())
        return min([self._meminfo("MemAvailable:"), *left])

    def _meminfo(self, name: str) -> int:
        meminfo = _words(self._root / "proc/meminfo")
        return int(meminfo[meminfo.index(name) + 1]) * 1024

    def _memory_limits(self) -> Iterator[tuple[int, int]]:
        """Each cgroup's limit, and how much under it cannot be reclaimed."""
        for group in self._cgroups("memory"):
            stat = _words(group / "memory.stat")
            counts = dict(zip(stat[::2], stat[1::2], strict=True))
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
                if (limit := _words(group / name)) and limit[0].isdigit():
                    yield int(limit[0]), int(counts.get("anon", counts.get("total_rss", 0)))

    def _socket_and_core(self, cpu: int) -> tuple[int, int]:
        """Return a CPU's socket, and the number of the first CPU on its core."""
        topology = self._root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        socket = _text(topology / "physical_package_id") or "0"
        siblings = _text(topology / "thread_siblings_list") or str(cpu)  # such as "2-3" or "2,10"
        return int(socket), int(re.split("[-,]", siblings)[0])

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """This process's group and every parent, in version 2 and in version 1."""
        for line in _text(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for level in (group, *group.parents):
                    yield self._root / "sys/fs/cgroup" / controllers / level


def process_use(pid: int) -> WorkerUse:
    clock = ctypes.c_int()
    resident = _words(Path(f"/proc/{pid}/statm"))
    try:
        if resident and not _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
            return WorkerUse(
                pid, time.clock_gettime(clock.value) * 1000, int(resident[1]) * mmap.PAGESIZE
            )
    except OSError:
        pass  # it has just ended
    return WorkerUse(pid)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()
