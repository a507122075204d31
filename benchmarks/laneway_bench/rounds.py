"""Runs workloads on several targets in turn, so that a drifting machine slows them all alike."""

import secrets
from collections.abc import Mapping

from rich.console import Console
from rich.progress import Progress

from laneway_bench.limits import memory_bytes
from laneway_bench.results import Results
from laneway_bench.targets import SocketTarget, Target
from laneway_bench.trial import Trial
from laneway_bench.workloads import KINDS, SHORT_PROMPT


async def run_rounds(
    results: Results,
    targets: Mapping[str, Target],
    workloads: list[tuple[str, int]],
    rounds: int,
    pids: dict[str, int],
) -> None:
    run_seed = secrets.token_hex(8)  # a server still has the last run's prompts in its cache
    for name, target in targets.items():
        warm_up = Trial(target, run_seed)
        await warm_up.run(warm_up.ask(SHORT_PROMPT, SHORT_PROMPT))
        if isinstance(target, SocketTarget):
            pids.setdefault(name, (await target.client.status()).pid)

    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        bar = progress.add_task("", total=len(workloads) * rounds * len(targets))
        for kind, size in workloads:
            workload, title = f"{kind}:{size}", KINDS[kind].title.format(size)
            for number in range(rounds):
                for name in reversed(list(targets)) if number % 2 else targets:
                    progress.update(bar, description=f"{title}, round {number + 1}", refresh=True)
                    trial = Trial(targets[name], f"{run_seed} {workload} {number}")
                    for figure in await KINDS[kind].run(trial, size):
                        row = results.row(workload, title, figure.name, figure.unit)
                        row.rounds.setdefault(name, []).append(figure.value)
                    if name in pids:
                        peak = results.peak_memory_bytes.get(name, 0)
                        results.peak_memory_bytes[name] = max(peak, memory_bytes(pids[name]))
                    progress.advance(bar)
