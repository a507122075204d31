"""The machine's cores and memory are divided among the workers here."""

from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import TypeVar

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import PackedModel
from laneway_daemon.machine import Machine
from laneway_daemon.packer import PROCESS_BYTES
from laneway_daemon.settings import Settings

_KV_SHARE = 0.5  # of the memory that is left; the machine has other work
_LEFT_BESIDE_EXPERTS = 1 / 8  # of the memory, for the KV pools and the machine's other work
_MODELS_AT_ONCE = 4  # at most this many are expected to divide that share
_FEWEST_TRIED_THREADS = 4  # fewer cannot keep the memory busy, so a trial would only lose time
_SPINS = 10_000  # before one of llama.cpp's threads sleeps; OpenMP's own count lasts milliseconds


T = TypeVar("T")


@dataclass(frozen=True)
class CpuShare:
    """This holds the cores that one worker is pinned to, and its thread counts.

    `cpu_shares` makes one for each of a model's workers. `decode_threads` is the count for
    decoding, and each core is listed as its logical CPUs.
    """

    cores: list[list[int]]  # the CPUs of each
    threads: int
    decode_threads: int

    @property
    def cpus(self) -> list[int]:
        """Return all the CPUs of the share's cores."""
        return _joined(self.cores)


def cpu_shares(settings: Settings, machine: Machine) -> list[CpuShare]:
    """Divide the machine's cores into one `CpuShare` for each of a model's workers.

    Shares overlap only if there are too few cores for the workers or their threads. Decoding waits
    on memory, so by default it uses only one hardware thread of each core.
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


def thread_cpus(share: CpuShare, machine: Machine) -> list[list[int]]:
    """Return the CPUs on which each of the native engine's threads may run.

    A step with fewer threads uses the first ones. So performance cores come first, then efficiency
    cores, and then each core's second CPU. Neighbours share a NUMA node, and Linux may move a
    thread among like CPUs. A worker that leaves cores to other programs is not placed at all.
    """
    threads = max(share.threads, share.decode_threads)
    if not len(share.cores) <= threads <= len(share.cpus):
        return []
    slow = machine.efficiency_cpus()
    alike: dict[tuple[int, bool, int], list[int]] = {}
    for core in share.cores:
        for rank, cpu in enumerate(core):
            alike.setdefault((rank, cpu in slow, machine.node(cpu)), []).append(cpu)
    return [alike[kind] for kind in sorted(alike) for _ in alike[kind]][:threads]


def decode_choices(share: CpuShare, settings: Settings, machine: Machine) -> list[int]:
    """Return the thread counts that the native engine times for decoding, the usual one first."""
    if settings.decode_threads:
        return []
    slow, usual = machine.efficiency_cpus(), share.decode_threads
    fast_cores = sum(core[0] not in slow for core in share.cores)
    others = {share.threads, fast_cores, usual // 2} - {usual}
    return [usual, *sorted(n for n in others if _FEWEST_TRIED_THREADS <= n <= share.threads)]


def llama_cpp_environment(share: CpuShare, *, uses_gpu: bool = False) -> dict[str, str]:
    """Return the environment variables that give llama.cpp huge pages and pin its threads.

    Its threads spin at every barrier, so two that land on one CPU waste each other's time. They are
    not pinned if the share has fewer CPUs than threads, nor for a GPU, since every thread that its
    driver starts would inherit the first thread's CPUs.
    """
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "GOMP_SPINCOUNT": str(_SPINS)}
    threads = max(share.threads, share.decode_threads)
    if threads <= len(share.cpus) and not uses_gpu:
        places = ("{" + ",".join(map(str, cpus)) + "}" for cpus in _thread_places(share, threads))
        environment |= {"OMP_PLACES": ",".join(places), "OMP_PROC_BIND": "close"}
    return environment


def _thread_places(share: CpuShare, threads: int) -> list[list[int]]:
    """Return the CPUs that each thread is pinned to, for `OMP_PLACES`.

    Every core gets one thread before any gets a second. A step with fewer threads uses the first
    entries, so its threads are on different cores too.
    """
    places = [_joined(cores) for cores in _divide(share.cores, min(threads, len(share.cores)))]
    for cpus in cycle(list(places)):
        if len(places) == threads:
            break
        if len(cpus) > 1:
            places.append([cpus.pop()])
    return places


def _divide(items: list[T], parts: int) -> list[list[T]]:
    """Cut a list into `parts` slices of nearly equal length, repeating items if it has too few."""
    bounds = pairwise(len(items) * part // parts for part in range(parts + 1))
    return [items[start : max(stop, start + 1)] for start, stop in bounds]


def _joined(cores: list[list[int]]) -> list[int]:
    """Return the CPUs of some cores as one list."""
    return [cpu for core in cores for cpu in core]


def fixed_bytes(model: ModelSpec, packed: PackedModel, workers: int) -> int:
    """Return the memory that a model needs besides its KV pools. Workers share the weights."""
    return (0 if model.uses_gpu else packed.resident_bytes) + (workers + 1) * PROCESS_BYTES


def paged_out_bytes(wanted_bytes: int, pageable_bytes: int, room_bytes: int) -> int:
    """Return how much of a model's experts to leave on disk, so that its KV pools have room too."""
    shortage = wanted_bytes - int(room_bytes * (1 - _LEFT_BESIDE_EXPERTS))
    return min(max(shortage, 0), pageable_bytes)


def kv_budget_bytes(left_bytes: int, model_count: int, workers: int) -> int:
    """Return the default bytes for one worker's KV pool, out of `left_bytes` of free memory.

    `_KV_SHARE` of that is divided among the models, counting at most `_MODELS_AT_ONCE`, and then
    among a model's workers.
    """
    return int(left_bytes * _KV_SHARE) // min(model_count, _MODELS_AT_ONCE) // workers
