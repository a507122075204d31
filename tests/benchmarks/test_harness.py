import asyncio
import json
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from laneway_bench.chart import draw_chart
from laneway_bench.limits import Limits
from laneway_bench.results import Results
from laneway_bench.rounds import run_rounds
from laneway_bench.targets import open_target
from tests.support.daemons import ANY_PORT, LANEWAY
from tests.support.embedders import REAL_EMBEDDER
from tests.support.tiny import write_checkpoint

BENCH = Path(LANEWAY).with_name("laneway-bench")


def test_ratios_above_one_are_wins_and_losses_are_drawn_too():
    results = Results("0", Limits("cpu", 2, 20e9, 0), ["a<b", "peer"], weight_bytes=100e6)
    rate, wait = (
        results.find_or_add_row("decode:1", "One", "throughput", "tokens/s"),
        results.find_or_add_row("chat:8", "Chat", "first token", "ms"),
    )
    rate.rounds = wait.rounds = {"a<b": [90, 100, 130], "peer": [50]}
    assert (rate.advantage("a<b", "peer"), wait.advantage("a<b", "peer"), rate.spread("a<b")) == (
        2,
        0.5,
        0.2,
    )
    assert results.share_of_limit(rate, "a<b") == (0.5, "bandwidth")
    labels = {text.text for text in ElementTree.fromstring(draw_chart(results))}
    assert {"a<b", "100 tokens/s (2x)", "100 ms (0.5x)"} <= labels


def test_a_small_vocabulary_gets_prompts_that_fit_it(daemons, tiny_model, capsys):
    daemon = daemons.start(model=tiny_model, http=ANY_PORT)

    async def measure(address):
        results = Results("0", Limits("cpu", 2, 20e9, 0), ["tiny"])
        async with open_target(address, str(tiny_model), None) as target:
            await run_rounds(results, {"tiny": target}, [("prefill", 50)], 1, {})
        return results

    for address in (str(daemon.socket), daemon.url):
        assert asyncio.run(measure(address)).rows[0].median("tiny") > 0
        assert "outside the vocabulary of 301" in capsys.readouterr().err


@pytest.mark.long
def test_every_workload_runs_on_the_socket_and_over_http(daemons, tmp_path):
    daemon = daemons.start(
        model=write_checkpoint(tmp_path / "model", vocab_size=30000), http=ANY_PORT
    )
    workloads = [
        "prefill:50",
        "decode:2",
        "deep:100",
        "repeat:9",
        "poisson:500",
        "chat:1",
        "prefix:3",
        "kill:2",
        "trips:1",
    ]
    command = [
        BENCH,
        f"socket={daemon.socket}",
        f"http={daemon.url}",
        "--rounds=1",
        f"--out={tmp_path}",
    ]
    done = subprocess.run(
        [*command, *(f"--workload={w}" for w in workloads)], capture_output=True, text=True
    )
    assert (done.returncode, "socket vs http" in done.stdout) == (0, True), done.stderr
    assert "vocabulary" not in done.stderr  # the usual prompts were used
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert list(dict.fromkeys(row["workload"] for row in rows)) == workloads
    (computed,) = (row["rounds"] for row in rows if row["figure"] == "prompt tokens computed")
    assert computed == {"socket": [2000 + 3 * 8], "http": [2000 + 3 * 8]}
    assert daemon.status().workers[0].restarts == 1


@pytest.mark.parametrize(
    "arguments", [["nameless"], ["a=/s", "-w", "sprint"], ["a=/s", "-w", "decode:0"]]
)
def test_bad_arguments_are_refused(arguments):
    assert subprocess.run([BENCH, *arguments], capture_output=True).returncode == 2


@pytest.mark.long
def test_the_embedding_workloads_run_by_socket_and_by_http(daemons, tiny_model):
    daemon = daemons.start(model=[tiny_model, REAL_EMBEDDER], http=ANY_PORT)

    async def measure(address, workloads):
        results = Results("0", Limits("cpu", 2, 20e9, 0), ["one"])
        async with open_target(address, "default", None) as target:
            await run_rounds(results, {"one": target}, workloads, 1, {})
        return [(row.figure, row.unit) for row in results.headlines if row.median("one") > 0]

    rows = asyncio.run(measure(daemon.url, [("embed", 20), ("query", 3)]))
    assert rows == [("embedding", "passages/s"), ("one query p50", "ms")]
    assert asyncio.run(measure(str(daemon.socket), [("index", 50)])) == [("first token p50", "ms")]
    assert daemon.status().totals.computed_tokens > 70 * 8
