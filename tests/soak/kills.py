"""SIGKILL for workers and daemons at random moments, under streams and conversations."""

import os
import random
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from tests.support.daemons import children_of, is_running, until

WORKER_KILLS, DAEMON_KILLS = 100, 20


def requests():
    rng = random.Random(0)
    opening = rng.choices(range(1000, 30000), k=100)
    return [
        (
            opening[: rng.choice([0, 100])]
            + rng.choices(range(1000, 30000), k=rng.randint(1, 150)),
            {
                "seed": seed,
                "max_tokens": rng.randint(10, 80),
                "ignore_eos": True,
                "stop": ["the end", "é."],
                "priority": rng.choice(["normal", "background"]),
            },
        )
        for seed in range(24)
    ]


def talk(client, name):
    conversation = client.conversation(name)
    replies = [
        conversation.send(f"Tell me about the number {n}.", seed=n, max_tokens=20).result().text
        for n in range(3)
    ]
    return replies, conversation.history()


def kills(daemons):
    with daemons.start(share_prefixes="off").connect() as client:
        solo = [
            (request, client.generate(request[0], **request[1]).result()) for request in requests()
        ]
        solo_talk = talk(client, "solo")
    daemon, rng, done = daemons.start(), random.Random(1), threading.Event()
    token_times, worker_kills, ever_seen = [], [], set()

    def stream(seed):
        pick = random.Random(seed).choice
        with daemon.connect(wait_s=30) as client:
            streams = 0
            while not done.is_set():
                (prompt, options), wanted = pick(solo)
                reply = client.generate(prompt, **options)
                assert "".join(delta.text for delta in reply) == wanted.text
                assert reply.result().tokens == wanted.tokens
                streams += 1
        return streams

    def converse():
        with daemon.connect(wait_s=30) as client:
            talks = 0
            while not done.is_set():
                assert talk(client, str(talks)) == solo_talk
                talks += 1
            assert all(client.conversation(str(n)).history() == solo_talk[1] for n in range(talks))
        return 3 * talks

    def chat():
        with daemon.connect(wait_s=30) as client:
            while not done.is_set():
                for _ in client.generate(
                    "Once upon a time", max_tokens=40, ignore_eos=True, priority="interactive"
                ):
                    token_times.append(time.monotonic())

    victims = ["worker"] * WORKER_KILLS + ["daemon"] * DAEMON_KILLS
    rng.shuffle(victims)
    with ThreadPoolExecutor(6) as threads:
        streams = [threads.submit(stream, seed) for seed in range(4)]
        turns, chatter = threads.submit(converse), threads.submit(chat)
        try:
            for victim in victims:
                time.sleep(rng.uniform(0.05, 1.8))  # which often lands in a load
                children = until(
                    lambda: (
                        (c := children_of(daemon.process.pid))
                        and "laneway_engine.worker" in c.values()
                        and c
                    )
                )
                ever_seen.update(children)
                if victim == "daemon":
                    daemon.kill()
                    daemon.launch()
                else:
                    with suppress(ProcessLookupError):
                        os.kill(
                            next(p for p, module in children.items() if module.endswith("worker")),
                            signal.SIGKILL,
                        )
                worker_kills.append((time.monotonic(), victim == "worker"))
        finally:
            done.set()
        streamed, stored, _ = sum(s.result() for s in streams), turns.result(), chatter.result()

    ever_seen.update(children_of(daemon.process.pid))
    daemon.kill()
    until(lambda: not any(map(is_running, ever_seen)))
    assert not list(Path("/dev/shm").glob("laneway-*"))
    pauses = resume_times(token_times, worker_kills)
    return (
        f"{WORKER_KILLS} worker kills and {DAEMON_KILLS} daemon kills; {streamed} streams and "
        f"{stored} turns, "
        "all equal to their solo replies; no process or shared memory left. A short stream paused "
        "for "
        f"{statistics.median(pauses):.2f} s (median) and {max(pauses):.2f} s (most), over the "
        f"{len(pauses)} "
        "pauses with one worker kill in them"
    )


def resume_times(token_times, kills):
    pauses = []
    for start, end in pairwise(token_times):
        if end - start > 0.1 and [worker for at, worker in kills if start - 0.05 < at < end] == [
            True
        ]:
            pauses.append(end - start)
    return pauses
