"""SIGKILL at random moments under long prompts, with the disk cache's files damaged in between."""

import os
import random
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests.support.daemons import children_of, until
from tests.support.disk_cache import DAMAGES, bytes_on_disk, files_of, restart

KILLS = 200
SAMPLED = {"temperature": 1.0, "max_tokens": 24, "ignore_eos": True, "logprobs": 0}


def prompts():
    rng = random.Random(0)
    openings = [rng.choices(range(3, 250), k=320) for _ in range(3)]
    return [rng.choice(openings) + rng.choices(range(3, 250), k=30 * n + 1) for n in range(9)]


def reply(client, seed, prompt):
    result = client.generate(prompt, seed=seed, **SAMPLED).result()
    return result.tokens, [each.logprob for each in result.logprobs]


def disk(daemons):
    folder = Path(daemons.enter_context(tempfile.TemporaryDirectory()))
    daemon = daemons.start(cache_dir=folder, disk_cache=100, keep_prefixes=1)
    with daemon.connect() as client:
        cold = [(each, reply(client, *each)) for each in enumerate(prompts())]
    limit = restart(daemon).status().disk_cache_bytes * 3 // 4  # so that it is always evicting
    restart(daemon, disk_cache=limit / 1e9)
    rng, done = random.Random(1), threading.Event()

    def ask(seed):
        pick, replies = random.Random(seed).choice, 0
        with daemon.connect(wait_s=30) as client:
            while not done.is_set():
                request, wanted = pick(cold)
                assert reply(client, *request) == wanted
                replies += 1
                time.sleep(pick([0, 0.3]))
        return replies

    def workers():
        return [pid for pid, name in children_of(daemon.process.pid).items() if "worker" in name]

    damaged = largest = read = 0
    with ThreadPoolExecutor(2) as threads:
        asking = [threads.submit(ask, seed) for seed in range(2)]
        try:
            for _ in range(KILLS):
                killed_at = time.monotonic() + rng.uniform(0.05, 3)
                while time.monotonic() < killed_at:
                    largest = max(largest, bytes_on_disk(daemon))
                    time.sleep(0.02)
                if rng.random() < 0.25:
                    read += daemon.wait_ready().status().totals.disk_cached_tokens
                    daemon.kill()
                    daemon.launch()
                else:
                    with suppress(ProcessLookupError):
                        os.kill(until(workers)[0], signal.SIGKILL)
                if len(files := files_of(daemon)) > 1:
                    with suppress(FileNotFoundError):
                        rng.choice([*DAMAGES.values()])(*rng.sample(files, 2), rng)
                        damaged += 1
        finally:
            done.set()
        replies = sum(each.result() for each in asking)
    found = daemon.log.count("the disk cache cannot read")
    assert limit / 2 < largest <= limit
    assert read
    assert found
    assert "Traceback" not in daemon.log
    return (
        f"{KILLS} kills and {damaged} damaged files; {replies} replies with the tokens and "
        f"log-probabilities of a cold daemon; at least {read:,} tokens read from disk, and {found} "
        f"reads stopped by damage; at most {largest / limit:.1%} of the bound in use"
    )
