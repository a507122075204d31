"""The `laneway-bench` command reads its arguments, runs the rounds and reports the results."""

import json
import sys
from contextlib import AsyncExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import aiohttp
import typer
import uvloop
from typer import Argument, BadParameter, Option

import laneway
from laneway_bench.chart import draw_chart
from laneway_bench.limits import measure_limits, usable_threads
from laneway_bench.results import Results
from laneway_bench.rounds import run_rounds
from laneway_bench.table import print_table
from laneway_bench.targets import BenchError, open_target
from laneway_bench.workloads import WORKLOADS

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _parse_pairs(pairs: list[str], form: str) -> dict[str, str]:
    """Turn NAME=VALUE arguments into a dict, or raise `BadParameter` for a bad or repeated one.

    `form` is the syntax that the error shows, such as "NAME=PID".
    """
    named = {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
    if len(named) < len(pairs) or not all([*named, *named.values()]):
        raise BadParameter(f"give each as {form}, with a name of its own")
    return named


def _parse_workload(spec: str) -> tuple[str, int]:
    """Turn KIND[:SIZE] into a key of `WORKLOADS` and a size, or raise `BadParameter`.

    Without SIZE, the size is the workload's default.
    """
    kind, _, size = spec.partition(":")
    if kind not in WORKLOADS or (size and not (size.isdecimal() and int(size))):
        raise BadParameter(
            f"{spec!r} is not one of {', '.join(WORKLOADS)}, with an optional :SIZE above 0"
        )
    return kind, int(size or WORKLOADS[kind].default_size)


@app.command()
def bench(
    targets: Annotated[
        list[str], Argument(help="NAME=SOCKET_PATH or NAME=URL. Ratios are against the last.")
    ],
    workload: Annotated[
        list[str] | None,
        Option(
            "--workload",
            "-w",
            help=f"KIND[:SIZE], of {', '.join(WORKLOADS)}.",
            show_default="prefill, decode:1, decode:8",
        ),
    ] = None,
    rounds: Annotated[int, Option(min=1, help="How often each target runs each workload.")] = 5,
    out: Annotated[Path | None, Option(help="A folder for results.json and chart.svg.")] = None,
    pid: Annotated[
        list[str] | None, Option(help="NAME=PID, to report an HTTP server's memory.")
    ] = None,
    model: Annotated[str, Option(help="The model's name in HTTP requests.")] = "default",
    api_key: Annotated[
        str | None, Option(envvar="LANEWAY_BENCH_API_KEY", help="For HTTP targets.")
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, help="For measuring the machine's limits.")
    ] = None,
    weight_mb: Annotated[
        float | None, Option(min=0, help="MB read per token, for the share of bandwidth.")
    ] = None,
    weight_millions: Annotated[
        float | None,
        Option(min=0, help="Millions of weights in the layers, for the share of the int8 rate."),
    ] = None,
) -> None:
    """Measure running servers side by side, in interleaved rounds."""
    addresses = _parse_pairs(targets, "NAME=ADDRESS")
    workloads = [_parse_workload(spec) for spec in workload or ["prefill", "decode:1", "decode:8"]]
    pids = _parse_pairs(pid or [], "NAME=PID")
    if not all(name in addresses and number.isdecimal() for name, number in pids.items()):
        raise BadParameter("--pid takes a target's name and a process id")
    if out:
        out.mkdir(parents=True, exist_ok=True)
    results = Results(
        laneway.__version__, measure_limits(threads or usable_threads()), list(addresses)
    )
    results.weight_bytes = weight_mb and weight_mb * 1e6
    results.weight_products = weight_millions and weight_millions * 1e6

    async def measure() -> None:
        async with AsyncExitStack() as stack:
            opened = {
                name: await stack.enter_async_context(open_target(address, model, api_key))
                for name, address in addresses.items()
            }
            await run_rounds(
                results, opened, workloads, rounds, {n: int(p) for n, p in pids.items()}
            )

    try:
        uvloop.run(measure())
        # A shared machine may have been busy the first time.
        results.limits = results.limits.best_of(measure_limits(results.limits.threads))
    finally:  # a late failure keeps the earlier figures
        if results.rows:
            print_table(results)
        if results.rows and out:
            (out / "results.json").write_text(json.dumps(asdict(results), indent=1) + "\n")
            (out / "chart.svg").write_text(draw_chart(results), "utf-8")


def main() -> None:
    """Run the command line, and turn an expected error into a one-line message and status 1."""
    try:
        app(prog_name="laneway-bench")
    except (BenchError, laneway.Error, aiohttp.ClientError, OSError) as error:
        sys.exit(f"laneway-bench: {error}")
