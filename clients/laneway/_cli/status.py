"""Prints a daemon's status for a person."""

from laneway import Status


def show_status(status: Status) -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, emoji=False)
    state = "ready" if status.ready else f"not ready: {status.detail}"
    totals = status.totals
    for line in (
        f"Laneway {status.version} (pid {status.pid}) is {state}",
        f"{status.model} as {status.weights}, context {status.context:,}",
        f"{len(status.lanes)} lanes busy, {status.queued} queued",
        f"{totals.requests:,} requests so far: {totals.generated_tokens:,} tokens generated, "
        f"{totals.cached_tokens:,} taken from the cache",
    ):
        console.print(line, soft_wrap=True)

    workers = Table(
        "worker",
        "pid",
        "state",
        "kernels",
        "threads",
        "KV tokens",
        "memory",
        "restarts",
        box=None,
        pad_edge=False,
    )
    for index, w in enumerate(status.workers):
        kv, memory = f"{w.kv_tokens_used:,}/{w.kv_tokens:,}", f"{w.memory_bytes / 1e6:,.0f} MB"
        cells = (
            index,
            w.pid or "-",
            "ready" if w.ready else "down",
            w.kernels or "-",
            w.threads,
            kv,
            memory,
            w.restarts,
        )
        workers.add_row(*map(str, cells))
    console.print("", workers)

    if status.lanes:
        lanes = Table(
            "worker",
            "priority",
            "state",
            "prompt",
            "computed",
            "generated",
            box=None,
            pad_edge=False,
        )
        for lane in status.lanes:
            counts = (lane.prompt_tokens, lane.computed_tokens, lane.generated_tokens)
            lanes.add_row(str(lane.worker), lane.priority, lane.state, *map(str, counts))
        console.print("", lanes)
