"""Targets take turns at each workload, so that a drifting machine slows them all alike."""

import secrets
import sys
from collections.abc import Mapping

from rich.console import Console
from rich.progress import Progress

import laneway
from laneway_bench.limits import memory_with_children_bytes
from laneway_bench.results import Results
from laneway_bench.targets import BadRequest, SocketTarget, Target
from laneway_bench.trial import LOW_TOKEN_IDS, USUAL_TOKEN_IDS, Trial
from laneway_bench.workloads import SHORT_PROMPT, WORKLOADS


async def run_rounds(
    results: Results,
    targets: Mapping[str, Target],
    workloads: list[tuple[str, int]],
    rounds: int,
    pids: dict[str, int],
) -> None:
    """Run each workload `rounds` times on each server, and add the measurements to `results`.

    The servers' order is reversed in every other round. `pids` maps a server's name to the process
    whose peak memory is recorded. A daemon that is reached by its socket is added to it.
    """
    run_seed = secrets.token_hex(8)  # a server still has the last run's prompts in its cache
    token_ids = USUAL_TOKEN_IDS
    for target in targets.values() if any(WORKLOADS[kind].embeds for kind, _ in workloads) else ():
        await (trial := Trial(target, run_seed, token_ids)).embed(trial.random_passages(8))
    try:
        if any(WORKLOADS[kind].generates for kind, _ in workloads):
            await _warm_up(targets, run_seed, token_ids)
    except (laneway.InvalidRequest, BadRequest) as refusal:
        await _warm_up(targets, run_seed, token_ids := LOW_TOKEN_IDS)
        print(
            f"Every target gets token ids below {token_ids.stop}, since one refused the usual "
            f"ids: {refusal}",
            file=sys.stderr,
        )
    for name, target in targets.items():
        if isinstance(target, SocketTarget):
            pids.setdefault(name, (await target.client.status()).pid)

    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        bar = progress.add_task("", total=len(workloads) * rounds * len(targets))
        for kind, size in workloads:
            workload, title = f"{kind}:{size}", WORKLOADS[kind].title.format(size)
            for number in range(rounds):
                for name in reversed(list(targets)) if number % 2 else targets:
                    progress.update(bar, description=f"{title}, round {number + 1}", refresh=True)
                    trial = Trial(targets[name], f"{run_seed} {workload} {number}", token_ids)
                    for figure in await WORKLOADS[kind].run(trial, size):
                        row = results.find_or_add_row(workload, title, figure.name, figure.unit)
                        row.rounds.setdefault(name, []).append(figure.value)
                    if name in pids:
                        peak = results.peak_memory_bytes.get(name, 0)
                        results.peak_memory_bytes[name] = max(
                            peak, memory_with_children_bytes(pids[name])
                        )
                    progress.advance(bar)


async def _warm_up(targets: Mapping[str, Target], seed: str, token_ids: range) -> None:
    """Send each server one short request, whose timing is discarded.

    The prompt holds the highest of `token_ids`, so that a model with too small a vocabulary refuses
    it now.
    """
    for target in targets.values():
        trial = Trial(target, seed, token_ids)
        prompt = [*trial.random_tokens(SHORT_PROMPT - 1), token_ids[-1]]
        await trial.send(trial.make_request(prompt, SHORT_PROMPT))
