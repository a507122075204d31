"""What the daemon, the rings and Python add to a step: a stream beside the bare kernels."""

import statistics
import time

from laneway_engine.contract import Span
from laneway_engine.kernels.binding import KernelFamily
from tests.support import tiny
from tests.support.daemons import REAL_MODEL
from tests.support.hub import locate

ROUNDS, TOKENS = 60, 64


def measure(daemons):
    daemon = daemons.start(speculate="off", threads=2)
    engine = tiny.load_engine(locate(REAL_MODEL), daemon.flags["cache_dir"], KernelFamily())
    graph, run = engine._bound_graph, engine._bound_graph.run

    def repeat(step):
        began = time.perf_counter()
        for _ in range(TOKENS - 1):
            run(step)
        bare_ms.append((time.perf_counter() - began) * 1000 / (TOKENS - 1))
        return True

    engine.step([Span(1, [5] * (16 + TOKENS // 2), 0)])  # the stream's mean depth
    graph.run = repeat
    options = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0.8, "top_k": 40}
    with daemon.connect() as client:
        for priority in ("normal", "interactive"):
            bare_ms, served_ms = [], []
            for seed in range(ROUNDS):
                result = client.generate([5] * 16, seed=seed, priority=priority, **options).result()
                served_ms.append(result.usage.decode_ms / (TOKENS - 1))
                engine.step([Span(1, [5], 1)])
                engine.cut(1, 16 + TOKENS // 2)
            share = statistics.median(1 - b / s for b, s in zip(bare_ms, served_ms, strict=True))
            print(
                f"One {priority} stream: a step takes {statistics.median(served_ms):.2f} ms, and "
                f"the kernels alone {statistics.median(bare_ms):.2f}; the rest is {share:.1%}"
            )
