"""Memory and descriptors over 5,000 requests, and CPU use when idle."""

import random
import time
from pathlib import Path

from laneway_daemon.machine import process_use
from tests.support.daemons import children_of

BATCH, BATCHES, WARM_UP_BATCHES = 20, 250, 25
IDLE_S = 10
MOST_GROWTH_BYTES = 4e6


def leaks(daemons):
    daemon, rng = daemons.start(kv_tokens=2048), random.Random(0)
    pids = [daemon.process.pid, *children_of(daemon.process.pid)]

    def batch():
        with daemon.connect() as client:
            streams = [
                client.generate(
                    " ".join(str(rng.randrange(100)) for _ in range(rng.randint(1, 4))),
                    max_tokens=4000 if number % 10 == 0 else 3,
                    ignore_eos=True,
                    logits=number % 7 == 0,
                    priority=rng.choice(["interactive", "normal", "background"]),
                )
                for number in range(BATCH)
            ]
            for stream in streams[::10]:
                if rng.random() < 0.5:
                    next(stream)
                stream.cancel()
            assert [s.result().finish_reason for s in streams] == (
                ["cancelled"] + ["length"] * 9
            ) * 2

    def usage():
        time.sleep(0.5)  # for the last connection to close
        descriptors = sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids)
        return sum(process_use(pid).memory_bytes for pid in pids), descriptors

    with daemon.connect() as client:
        client.generate(list(range(1000, 3040)), max_tokens=1).result()  # fills the pool
    samples = []
    for batches in [WARM_UP_BATCHES, *[BATCHES // 5] * 5]:
        for _ in range(batches):
            batch()
        samples.append(usage())
    memory, descriptors = zip(*samples, strict=True)
    assert len(set(descriptors)) == 1, descriptors
    assert memory[-1] - memory[0] < MOST_GROWTH_BYTES, memory

    time.sleep(3)
    before_ms = sum(process_use(pid).cpu_ms for pid in pids)
    time.sleep(IDLE_S)
    idle_ms = sum(process_use(pid).cpu_ms for pid in pids) - before_ms
    return (
        f"over {BATCH * BATCHES} requests, a tenth cancelled: "
        f"{', '.join(f'{m / 1e6:.1f}' for m in memory)} MB "
        f"resident, and {descriptors[0]} descriptors throughout; idle CPU "
        f"{idle_ms / (10 * IDLE_S):.3f}%"
    )
