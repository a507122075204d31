"""What the disk cache saves and costs: python -m tests.measure.disk_cache MODEL [restart|rates]"""

import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.daemons import Daemons
from tests.support.disk_cache import files_of, restart

PROMPT_TOKENS, RESTARTS = 6000, 3
ROUNDS = int(os.environ.get("ROUNDS", "60"))


def first_token(daemon, prompt):
    """The seconds until it comes, and the logits of a few."""
    with daemon.connect() as client:
        began = time.perf_counter()
        stream = client.generate(prompt, seed=1, max_tokens=4, ignore_eos=True, logits=True)
        deltas = [next(stream)]
        seconds = time.perf_counter() - began
        return seconds, np.vstack([it.logits for it in [*deltas, *stream] if it.tokens]).tobytes()


def leave_page_cache(daemon):
    for path in files_of(daemon):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def after_a_restart(daemons):
    daemon = daemons.start(disk_cache=10)
    prompt = random.Random(0).choices(range(1000, 30000), k=PROMPT_TOKENS)
    cold_s, wanted = first_token(daemon, prompt)
    print(f"Cold: {cold_s:.1f} s", flush=True)
    for where, prepare in (("Linux's page cache", id), ("the disk itself", leave_page_cache)):
        times = []
        for _ in range(RESTARTS):
            prepare(restart(daemon))
            seconds, logits = first_token(daemon, prompt)
            assert logits == wanted
            times.append(seconds)
        print(
            f"{daemon.status().disk_cache_bytes / 1e6:,.0f} MB from {where}: "
            f"{(median := statistics.median(times)):.2f} s ({min(times):.2f} to {max(times):.2f}), "
            f"{cold_s / median:.0f}x sooner, with equal logits",
            flush=True,
        )


def rates(daemons):
    """Each request has a new prompt. What is left to write is written before the next starts.

    Two equal daemons differ by a few percent for as long as they run, so they are often restarted.
    """
    pair = [daemons.start(disk_cache=size, speculate="off", kv_tokens=4096) for size in (10, 0)]
    rng, ratios = random.Random(1), {"prefill": [], "decode": []}
    for turn in range(ROUNDS):
        if turn % 4 == 0:
            for daemon in rng.sample(pair, 2):
                with restart(daemon).connect() as client:
                    client.generate([turn] * 200, max_tokens=8).result()
        prompt, usages = rng.choices(range(1000, 30000), k=1000), {}
        for daemon in pair[:: 1 if turn % 2 else -1]:
            with daemon.connect() as client:
                usages[daemon] = (
                    client.generate(prompt, max_tokens=64, ignore_eos=True).result().usage
                )
            time.sleep(0.5)
        on, off = map(usages.get, pair)
        ratios["prefill"].append(off.prefill_ms / on.prefill_ms)
        ratios["decode"].append(off.decode_ms / on.decode_ms)
    assert len(files_of(pair[0])) >= 33 * ROUNDS
    for name, values in ratios.items():
        low, median, high = statistics.quantiles(values)
        print(f"The rate of {name}, on over off: {median:.3f} (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    measures = {"restart": after_a_restart, "rates": rates}
    with tempfile.TemporaryDirectory() as cache:
        for name in sys.argv[2:] or measures:
            with Daemons(sys.argv[1], Path(cache)) as daemons:
                measures[name](daemons)
