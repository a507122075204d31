"""Divides the machine's cores and memory among the workers."""

from dataclasses import dataclass
from itertools import pairwise

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import PackedModel
from laneway_daemon.machine import Machine
from laneway_daemon.settings import Settings

_KV_SHARE = 0.5  # of the memory that is left; the machine has other work
_MODELS_AT_ONCE = 4  # at most this many are expected to divide that share
_PROCESS_BYTES = 100 * 2**20  # for each worker, and again for the text process
_SPINS = 10_000  # before one of llama.cpp's threads sleeps; OpenMP's own count lasts milliseconds


@dataclass(frozen=True)
class CpuShare:
    cpus: list[int]
    threads: int
    decode_threads: int


def cpu_shares(settings: Settings, machine: Machine) -> list[CpuShare]:
    """Decoding waits on memory, so a core's second hardware thread does not help it."""
    every, workers = machine.cpus(), settings.workers
    shares = []
    for index in range(workers):
        start, stop = len(every) * index // workers, len(every) * (index + 1) // workers
        cpus = every[start : max(stop, start + 1)]
        threads = settings.threads or max(1, min(len(cpus), machine.usable_cpus() // workers))
        decode_threads = settings.decode_threads or min(threads, machine.cores(cpus))
        fits = max(threads, decode_threads) <= len(cpus)
        shares.append(CpuShare(cpus if fits else every, threads, decode_threads))
    return shares


def llama_cpp_environment(share: CpuShare) -> dict[str, str]:
    """Huge pages for what it allocates, and CPUs of its own for each thread.

    Its threads spin at every barrier. Beside any busy program the kernel would put two of them on
    one CPU, where each spins away the time that the other needs.
    """
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "GOMP_SPINCOUNT": str(_SPINS)}
    cpus, threads = share.cpus, max(share.threads, share.decode_threads)
    if threads <= len(cpus):
        bounds = pairwise(len(cpus) * thread // threads for thread in range(threads + 1))
        places = ("{" + ",".join(map(str, cpus[start:stop])) + "}" for start, stop in bounds)
        environment |= {"OMP_PLACES": ",".join(places), "OMP_PROC_BIND": "spread"}
    return environment


def fixed_bytes(model: ModelSpec, packed: PackedModel, workers: int) -> int:
    """Return the memory that a model needs besides its KV pools. Workers share the weights."""
    return (0 if model.uses_gpu else packed.resident_bytes) + (workers + 1) * _PROCESS_BYTES


def kv_budget_bytes(left_bytes: int, model_count: int, workers: int) -> int:
    """Return the memory that each worker's KV pool may take by default, of that which is left."""
    return int(left_bytes * _KV_SHARE) // min(model_count, _MODELS_AT_ONCE) // workers
