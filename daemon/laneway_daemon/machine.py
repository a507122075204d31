"""The CPUs and memory that this process may use follow from its affinity and its cgroups."""

import ctypes
import mmap
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from laneway_abi.protocol.records import WorkerUse

_LEAST_FAST_CAPACITY = 700  # the fastest CPU has 1,024
_libc = ctypes.CDLL(None)


class Machine:
    """This reads /proc and /sys to find the CPUs and memory that this process may use.

    It takes the process's CPU affinity and cgroup limits into account.
    """

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def cores(self) -> list[list[int]]:
        """Return the CPU numbers that this process may use, as one list for each physical core.

        The cores are sorted by processor socket and NUMA node.
        """
        cores: dict[tuple[int, int, int], list[int]] = {}
        for cpu in sorted(os.sched_getaffinity(0)):
            socket, first = self._socket_and_core(cpu)
            cores.setdefault((socket, self.node(cpu), first), []).append(cpu)
        return [cores[key] for key in sorted(cores)]

    def node(self, cpu: int) -> int:
        """Return the number of a CPU's NUMA node."""
        links = (self._root / f"sys/devices/system/cpu/cpu{cpu}").glob("node[0-9]*")
        return next((int(link.name.removeprefix("node")) for link in links), 0)

    def efficiency_cpus(self) -> set[int]:
        """Return the CPUs of the slower cores, if the machine has two kinds.

        Linux lists them for Intel, and gives each CPU a capacity on Arm.
        """
        slow: set[int] = set()
        listed = _read_text(self._root / "sys/devices/cpu_atom/cpus")  # such as "12-19"
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", listed):
            slow.update(range(int(first), int(last or first) + 1))
        for cpu in os.sched_getaffinity(0):
            capacity = _read_text(self._root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity")
            if capacity and int(capacity) < _LEAST_FAST_CAPACITY:
                slow.add(cpu)
        return slow

    def usable_cpus(self) -> int:
        """Return how many CPUs this process can keep busy, under its affinity and CPU quota.

        A quota is rounded down, since a throttled thread would hold up all the others.
        """
        count = len(os.sched_getaffinity(0))
        for group in self._cgroups("cpu"):
            quota = _read_words(group / "cpu.max") or (
                _read_words(group / "cpu.cfs_quota_us") + _read_words(group / "cpu.cfs_period_us")
            )
            if quota and quota[0].isdigit():
                count = min(count, max(1, int(quota[0]) // int(quota[1])))
        return count

    def total_bytes(self) -> int:
        """Return the machine's memory, or the lowest cgroup limit if that is less."""
        return min(
            [self._meminfo_bytes("MemTotal:"), *(limit for limit, _ in self._memory_limits())]
        )

    def available_bytes(self) -> int:
        """Return how much more memory this process can take, within its cgroups' limits.

        Mapped files count as available, since the kernel can drop them from memory.
        """
        left = (max(0, limit - used) for limit, used in self._memory_limits())
        return min([self._meminfo_bytes("MemAvailable:"), *left])

    def _meminfo_bytes(self, name: str) -> int:
        """Return one field of /proc/meminfo, in bytes."""
        meminfo = _read_words(self._root / "proc/meminfo")
        return int(meminfo[meminfo.index(name) + 1]) * 1024

    def _memory_limits(self) -> Iterator[tuple[int, int]]:
        """Yield each cgroup's memory limit, with the bytes under it that cannot be reclaimed."""
        for group in self._cgroups("memory"):
            stat = _read_words(group / "memory.stat")
            counts = dict(zip(stat[::2], stat[1::2], strict=True))
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
                if (limit := _read_words(group / name)) and limit[0].isdigit():
                    yield int(limit[0]), int(counts.get("anon", counts.get("total_rss", 0)))

    def _socket_and_core(self, cpu: int) -> tuple[int, int]:
        """Return a logical CPU's processor socket, and the first CPU of its physical core."""
        topology = self._root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        socket = _read_text(topology / "physical_package_id") or "0"
        siblings = _read_text(topology / "thread_siblings_list") or str(
            cpu
        )  # such as "2-3" or "2,10"
        return int(socket), int(re.split("[-,]", siblings)[0])

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """Yield the folders of this process's cgroup and its ancestors, for cgroup v1 and v2.

        `controller` is the kernel's name for the resource, such as "cpu" or "memory".
        """
        for line in _read_text(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for level in (group, *group.parents):
                    yield self._root / "sys/fs/cgroup" / controllers / level


def process_use(pid: int) -> WorkerUse:
    """Return a process's CPU time and resident memory, or only its pid if it has ended."""
    clock = ctypes.c_int()
    resident = _read_words(Path(f"/proc/{pid}/statm"))
    try:
        if resident and not _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
            return WorkerUse(
                pid, time.clock_gettime(clock.value) * 1000, int(resident[1]) * mmap.PAGESIZE
            )
    except OSError:
        pass  # it has just ended
    return WorkerUse(pid)


def _read_text(path: Path) -> str:
    """Return a file's text, or an empty string if it cannot be read."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _read_words(path: Path) -> list[str]:
    """Return a file's text split at whitespace, or no words if it cannot be read."""
    return _read_text(path).split()
