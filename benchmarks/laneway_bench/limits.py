"""The benchmark measures what the machine can do at most, and how much memory a server takes."""

import ctypes
import os
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import numpy as np

_READ_BYTES = 2**29  # in all; far more than a last-level cache
_TRIES = 5


@dataclass(frozen=True)
class Limits:
    """This holds a machine's measured peak rates of reading memory and multiplying int8 numbers.

    `measure_limits` makes it, and the benchmark reports a server's speed as a share of these.
    """

    cpu: str
    threads: int
    read_bytes_per_s: float
    int8_products_per_s: float  # 0 where it is not measured

    def best_of(self, other: "Limits") -> "Limits":
        """Return a copy that has the higher of the two measurements of each rate."""
        return replace(
            self,
            read_bytes_per_s=max(self.read_bytes_per_s, other.read_bytes_per_s),
            int8_products_per_s=max(self.int8_products_per_s, other.int8_products_per_s),
        )


def measure_limits(threads: int) -> Limits:
    """Measure peak memory bandwidth and int8 rate on this many threads, best of five tries."""
    library = ctypes.CDLL(str(files("laneway_bench") / "liblaneway_limits.so"))
    library.lw_read.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.lw_multiply.argtypes, library.lw_multiply.restype = [ctypes.c_long], ctypes.c_double
    memory = np.ones((threads, _READ_BYTES // 8 // threads), np.uint64)

    def read(thread: int) -> float:
        library.lw_read(memory[thread].ctypes.data, memory[thread].size)
        return memory[thread].nbytes  # type: ignore[no-any-return]

    def best_rate(work: Callable[[int], float]) -> float:
        """Run `work` on every thread at once, and return the best total per second of any try."""
        rates = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(_TRIES):
                began_s = time.perf_counter()
                rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - began_s))
        return max(rates)

    return Limits(
        _cpu_name(), threads, best_rate(read), best_rate(lambda _: library.lw_multiply(30_000_000))
    )


def _cpu_name() -> str:
    """Return the CPU's model name, or its architecture if the kernel gives no name."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def memory_with_children_bytes(pid: int) -> int:
    """Return the memory of a process and its direct children.

    Shared memory is divided among the processes that map it, as in Linux's PSS.
    """
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            if pid in (int(process.name), parent):
                words = (process / "smaps_rollup").read_text().split()
                total += int(words[words.index("Pss:") + 1]) * 1024
    return total


def usable_threads() -> int:
    """Return the number of CPUs that this process may run on."""
    return len(os.sched_getaffinity(0))
