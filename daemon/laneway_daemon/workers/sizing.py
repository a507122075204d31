"""The machine's cores and memory are divided among the workers here."""

from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import TypeVar

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import PackedModel
from laneway_daemon.machine import Machine
from laneway_daemon.settings import Settings

_KV_SHARE = 0.5  # of the memory that is left; the machine has other work
_MODELS_AT_ONCE = 4  # at most this many are expected to divide that share
_PROCESS_BYTES = 100 * 2**20  # for each worker, and again for the text process
_SPINS = 10_000  # before one of llama.cpp's threads sleeps; OpenMP's own count lasts milliseconds


T = TypeVar("T")


@dataclass(frozen=True)
class CpuShare:
    """A CPU share is the cores that one worker runs on, and how many threads it uses there."""

    cores: list[list[int]]  # the CPUs of each
    threads: int
    decode_threads: int

    @property
    def cpus(self) -> list[int]:
        """Return all the CPUs of the share's cores."""
        return _joined(self.cores)


def cpu_shares(settings: Settings, machine: Machine) -> list[CpuShare]:
    """Divide the cores among the workers. No two share a core unless there are too few cores.

    Decoding waits on memory, so by default it uses only one hardware thread of each core.
    """
    every, workers = machine.cores(), settings.workers
    divisible = every if workers <= len(every) else [[cpu] for cpu in _joined(every)]
    shares = []
    for cores in _divide(divisible, workers):
        cpus = len(_joined(cores))
        allowed = machine.usable_cpus() * cpus // len(_joined(every))
        threads = settings.threads or max(1, allowed)
        decode_threads = settings.decode_threads or min(threads, len(cores))
        fits = max(threads, decode_threads) <= cpus
        shares.append(CpuShare(cores if fits else every, threads, decode_threads))
    return shares


def llama_cpp_environment(share: CpuShare) -> dict[str, str]:
    """Return the variables that give llama.cpp huge pages, and each thread CPUs of its own.

    Its threads spin at every barrier. Beside any busy program the kernel would put two of them on
    one CPU, where each spins away the time that the other needs.
    """
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "GOMP_SPINCOUNT": str(_SPINS)}
    if (threads := max(share.threads, share.decode_threads)) <= len(share.cpus):
        places = ("{" + ",".join(map(str, cpus)) + "}" for cpus in _thread_places(share, threads))
        environment |= {"OMP_PLACES": ",".join(places), "OMP_PROC_BIND": "close"}
    return environment


def _thread_places(share: CpuShare, threads: int) -> list[list[int]]:
    """Return the CPUs of each thread. Every core gets one thread before any gets a second.

    A step with fewer threads takes the first places, so its threads are on different cores too.
    """
    places = [_joined(cores) for cores in _divide(share.cores, min(threads, len(share.cores)))]
    for cpus in cycle(list(places)):
        if len(places) == threads:
            break
        if len(cpus) > 1:
            places.append([cpus.pop()])
    return places


def _divide(items: list[T], parts: int) -> list[list[T]]:
    """Cut a list into runs of nearly equal length. With too few items, runs repeat an item."""
    bounds = pairwise(len(items) * part // parts for part in range(parts + 1))
    return [items[start : max(stop, start + 1)] for start, stop in bounds]


def _joined(cores: list[list[int]]) -> list[int]:
    """Return the CPUs of some cores as one list."""
    return [cpu for core in cores for cpu in core]


def fixed_bytes(model: ModelSpec, packed: PackedModel, workers: int) -> int:
    """Return the memory that a model needs besides its KV pools. Workers share the weights."""
    return (0 if model.uses_gpu else packed.resident_bytes) + (workers + 1) * _PROCESS_BYTES


def kv_budget_bytes(left_bytes: int, model_count: int, workers: int) -> int:
    """Return the memory that each worker's KV pool may take by default, of that which is left."""
    return int(left_bytes * _KV_SHARE) // min(model_count, _MODELS_AT_ONCE) // workers
