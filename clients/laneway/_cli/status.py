"""`laneway status` and `laneway top` show a daemon's status to a person, once or live."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

import laneway
from laneway import ModelStatus, Status
from laneway_abi.quantities import format_bytes


def show_status(status: Status) -> None:
    """Print a daemon's status once."""
    Console().print(_render_status(status))


def show_live(get_status: Callable[[], Status], interval_s: float) -> None:
    """Redraw the daemon's status on the whole screen every `interval_s`, until Ctrl-C.

    If the daemon goes away, this shows the error and keeps trying.
    """
    before, before_s = get_status(), time.monotonic()
    with (
        Live(_render_status(before), screen=True, auto_refresh=False) as live,
        suppress(KeyboardInterrupt),
    ):
        live.refresh()
        while True:
            time.sleep(interval_s)
            try:
                status, now_s = get_status(), time.monotonic()
            except laneway.Unavailable as error:
                live.update(Text(str(error)), refresh=True)
                continue
            live.update(
                _render_status(status, _format_rates(before, status, now_s - before_s)),
                refresh=True,
            )
            before, before_s = status, now_s


def _format_rates(before: Status, after: Status, seconds: float) -> str:
    """Return a line with the token rates and the workers' CPU use between two statuses."""

    def rate(count: Callable[[Status], float]) -> float:
        return max(0, count(after) - count(before)) / seconds  # a restart resets the counts

    return (
        f"Tokens a second: {rate(lambda s: s.totals.computed_tokens):,.0f} computed, "
        f"{rate(lambda s: s.totals.generated_tokens):,.0f} generated, "
        f"{rate(lambda s: s.totals.cached_tokens):,.0f} cached. "
        f"Workers' CPU: {rate(lambda s: sum(w.cpu_ms for w in s.workers)) / 10:.0f}%"
    )


def _describe_model(model: ModelStatus, status: Status) -> str:
    """Return a line with a model's state, or if it is ready, with how it is loaded."""
    if model.state != "ready":
        return f"{model.name} is {model.state}" + (f": {model.detail}" if model.detail else "")
    workers = [str(index) for index, w in enumerate(status.workers) if w.model == model.name]
    return (
        f"{model.name} as {model.weights}, context {model.context:,}, on the {model.engine} engine"
        + (f" ({model.engine_reason})" if model.engine_reason else "")
        + (f", on {model.device}" if model.device else "")
        + (f", in worker {' and '.join(workers)}" if len(status.models) > 1 else "")
        + ("" if model.reproducible else "; a reply may vary with what else is running")
    )


def _describe_disk_cache(status: Status) -> str:
    """Return a line with the disk cache's size, and what has been read from it."""
    size, limit = map(format_bytes, (status.disk_cache_bytes, status.disk_cache_limit_bytes))
    tokens, hits = status.totals.disk_cached_tokens, status.totals.disk_cache_hits
    return f"The disk cache holds {size} of {limit}; {hits:,} hits have read {tokens:,} tokens"


def _render_status(status: Status, *more_lines: str) -> Group:
    """Lay out a status: summary lines, then `more_lines`, then tables of workers and lanes."""
    totals = status.totals
    lines = (
        f"Laneway {status.version} (pid {status.pid}) is "
        f"{'ready' if status.ready else f'not ready: {status.detail}'}",
        *(_describe_model(model, status) for model in status.models),
        f"{len(status.lanes)} lanes busy, {status.queued} queued",
        f"{totals.requests:,} requests so far: {totals.generated_tokens:,} tokens generated, "
        f"{totals.cached_tokens:,} cached, {totals.preemptions:,} preemptions",
        *[_describe_disk_cache(status)] * bool(status.disk_cache_limit_bytes),
        *more_lines,
    )
    workers = _build_table(
        ("worker", "pid", "state", "confined", "kernels", "KV tokens", "memory", "restarts"),
        (
            (
                index,
                w.pid or "-",
                "ready" if w.ready else "down",
                "yes" if w.confined else "no",
                f"{w.kernels or '-'} x{w.threads}",
                f"{w.kv_tokens_used:,}/{w.kv_tokens:,}",
                f"{w.memory_bytes / 1e6:,.0f} MB",
                w.restarts,
            )
            for index, w in enumerate(status.workers)
        ),
    )
    lanes = _build_table(
        ("worker", "priority", "state", "prompt", "computed", "generated"),
        (
            (
                lane.worker,
                lane.priority,
                lane.state,
                lane.prompt_tokens,
                lane.computed_tokens,
                lane.generated_tokens,
            )
            for lane in status.lanes
        ),
    )
    tables = (Group("", table) for table in (workers, lanes) if table.row_count)
    return Group(*map(Text, lines), *tables)


def _build_table(headings: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> Table:
    """Return a borderless table whose cells are plain text, never read as markup."""
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table
