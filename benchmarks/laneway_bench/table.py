"""A run's results are printed as a Markdown table."""

from rich import box
from rich.console import Console
from rich.table import Table

from laneway_bench.results import Results, Row, format_number


def _format_cell(results: Results, row: Row, target: str) -> str:
    """Return a table cell: a server's median, with its spread and share of the machine's peak."""
    if target not in row.rounds:
        return ""
    text = format_number(row.median(target))
    if len(row.rounds[target]) > 1:
        text += f" ±{row.spread(target):.0%}"
    if share := results.share_of_limit(row, target):
        text += f" ({share[0]:.0%} of {share[1]})"
    return text


def print_table(results: Results) -> None:
    """Print the results as a Markdown table with ratios to the last server, then the peak rates."""
    *contenders, baseline = results.targets
    ratios = [f"{name} vs {baseline}" for name in contenders]
    table = Table("workload", "figure", *results.targets, *ratios, box=box.MARKDOWN)
    for row in results.rows:
        advantages = (row.advantage(name, baseline) for name in contenders)
        table.add_row(
            row.title if row in results.headlines else "",
            f"{row.figure}, {row.unit}",
            *(_format_cell(results, row, name) for name in results.targets),
            *(f"{format_number(times)}x" if times else "" for times in advantages),
        )
    if peaks := results.peak_memory_bytes:
        table.add_row(
            "Whole run",
            "peak memory, MB",
            *(format_number(peaks[n] / 1e6) if n in peaks else "" for n in results.targets),
        )

    limits = results.limits
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    rates = f"reads {limits.read_bytes_per_s / 1e9:.1f} GB/s"
    if limits.int8_products_per_s:
        rates += f", {limits.int8_products_per_s / 1e9:.0f} G int8 products/s"
    console.print(f"{limits.cpu}, {limits.threads} threads: {rates}")
    console.print("Medians, ± half the range. A ratio above 1 is a win, whatever the unit.")
