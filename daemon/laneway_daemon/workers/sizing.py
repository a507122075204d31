"""Divides the machine's cores and memory among the workers."""

from dataclasses import dataclass

from laneway_daemon.machine import Machine
from laneway_daemon.settings import Settings

_KV_SHARE = 0.5  # of the memory that is left; the machine has other work
_PROCESS_BYTES = 150 * 2**20  # kept back for each worker, and again for the daemon and text process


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
        shares.append(
            CpuShare(
                cpus if max(threads, decode_threads) <= len(cpus) else every,
                threads,
                decode_threads,
            )
        )
    return shares


def kv_budget_bytes(settings: Settings, machine: Machine, weights_bytes: int) -> int:
    """For each worker. The weights count once, since all map the same file."""
    left = machine.available_bytes() - weights_bytes - (settings.workers + 1) * _PROCESS_BYTES
    return max(0, int(left * _KV_SHARE) // settings.workers)
