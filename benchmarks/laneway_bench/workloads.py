"""Each workload fixes its prompt and reply lengths, and returns its headline figure first."""

import asyncio
import os
import signal
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, replace

from laneway_abi.shared_memory.regions import Region, create_segment
from laneway_abi.shared_memory.rings import RingReader, RingWriter, new_shape, ring_bytes
from laneway_bench.targets import SocketTarget, Timing
from laneway_bench.trial import (
    Figure,
    Trial,
    duration_s,
    gap_figures,
    percentile,
    percentile_figures,
)

SHORT_PROMPT = 16
REPLY = 128
CHAT_PROMPT, CHAT_REPLY = 32, 64
LONG_PROMPT = 2000
_AGENTS_HEAD_START_S = 1.0
_POISSON_REQUESTS = 40
_ROUND_TRIPS = 1000
_IDLE_CHATS, _CHAT_PAUSE_S = 20, (0.2, 0.6)


async def measure_prefill(trial: Trial, tokens: int) -> list[Figure]:
    """Measure how fast one prompt of this many tokens is read, by the time to the first token."""
    seconds = (await trial.send(trial.make_request(tokens, 1))).first_token_s
    return [
        Figure("prefill", tokens / seconds, "tokens/s"),
        Figure("first token", 1000 * seconds, "ms"),
    ]


async def measure_decode(trial: Trial, streams: int) -> list[Figure]:
    """Measure the throughput and latency of this many replies at once, each to a short prompt."""
    timings = await asyncio.gather(
        *(trial.send(trial.make_request(SHORT_PROMPT, REPLY)) for _ in range(streams))
    )
    first_token_s = statistics.median(timing.first_token_s for timing in timings)
    return [
        Figure("throughput", streams * REPLY / duration_s(timings), "tokens/s"),
        Figure("first token", 1000 * first_token_s, "ms"),
        *gap_figures(timings),
    ]


async def measure_decode_at_depth(trial: Trial, depth: int) -> list[Figure]:
    """Measure how fast one reply is generated after a prompt of `depth` tokens."""
    timing = await trial.send(trial.make_request(depth, CHAT_REPLY))
    return [
        Figure("decode", timing.decode_rate, "tokens/s"),
        Figure("prefill", depth / timing.first_token_s, "tokens/s"),
    ]


async def measure_repetitive_reply(trial: Trial, period: int) -> list[Figure]:
    """Measure a greedy reply to a passage of `period` tokens that has come three times.

    A model then copies the passage, which is the best case for speculation.
    """
    timing = await trial.send(
        replace(trial.make_request(trial.random_tokens(period) * 3, REPLY), temperature=0)
    )
    return [Figure("decode", timing.decode_rate, "tokens/s")]


async def measure_poisson_arrivals(trial: Trial, per_second: int) -> list[Figure]:
    """Measure latency and throughput while requests arrive at random, at this mean rate.

    The loop is open: a request is timed from when it was due, however late it could be sent.
    """
    due_s, tasks = time.perf_counter(), []
    for _ in range(_POISSON_REQUESTS):
        due_s += trial.rng.expovariate(per_second)
        await asyncio.sleep(due_s - time.perf_counter())
        tasks.append(asyncio.create_task(trial.send(trial.make_request(64, 32), Timing(due_s))))
    timings = await asyncio.gather(*tasks)
    tokens = sum(timing.tokens for timing in timings)
    return [
        *percentile_figures("first token", [timing.first_token_s for timing in timings]),
        *gap_figures(timings),
        Figure("throughput", tokens / duration_s(timings), "tokens/s"),
    ]


async def measure_chat_behind_agents(trial: Trial, agents: int) -> list[Figure]:
    """Measure an interactive chat's latency while `agents` long background prompts are running.

    It also reports the ratios to the same kind of chat on an idle server, and the background
    prompts' throughput.
    """

    async def computed_tokens() -> int:
        """Return the daemon's total of computed tokens, or 0 for an HTTP target."""
        if not isinstance(trial.target, SocketTarget):
            return 0
        return (await trial.target.client.status()).totals.computed_tokens

    idle = await trial.send(trial.make_request(CHAT_PROMPT, CHAT_REPLY, "interactive"))
    await asyncio.sleep(2.5)  # or the agents would start on the short steps that follow a chat
    batch = asyncio.gather(
        *(trial.send(trial.make_request(LONG_PROMPT, 16, "background")) for _ in range(agents))
    )
    await asyncio.sleep(_AGENTS_HEAD_START_S)
    before = await computed_tokens()
    chat = await trial.send(trial.make_request(CHAT_PROMPT, CHAT_REPLY, "interactive"))
    by_agents = await computed_tokens() - before - (CHAT_PROMPT + CHAT_REPLY - 1)
    timings = await batch
    gap_s = percentile(chat.gaps_s, 95)
    figures = [
        Figure("first token", 1000 * chat.first_token_s, "ms"),
        Figure("first token, over idle", chat.first_token_s / idle.first_token_s, "x"),
        Figure("token gap p95", 1000 * gap_s, "ms"),
        Figure("token gap p95, over idle", gap_s / percentile(idle.gaps_s, 95), "x"),
        Figure("agents, whole run", agents * LONG_PROMPT / duration_s(timings), "tokens/s"),
    ]
    if isinstance(trial.target, SocketTarget):
        figures.append(
            Figure("agents, during the chat", by_agents / duration_s([chat]), "tokens/s")
        )
    return figures


async def measure_shared_prefix(trial: Trial, count: int) -> list[Figure]:
    """Send `count` requests with one long prefix at once, to measure the prefix cache.

    It reports the time until all have ended, and how many prompt tokens were not cached.
    """
    opening = trial.random_tokens(LONG_PROMPT)
    requests = [trial.make_request(opening + trial.random_tokens(8), 16) for _ in range(count)]
    timings = await asyncio.gather(*map(trial.send, requests))
    cached = sum(timing.cached_tokens for timing in timings)
    computed = sum(len(request.prompt) for request in requests) - cached
    return [
        Figure("all done", duration_s(timings), "s"),
        Figure("prompt tokens computed", computed, "tokens"),
    ]


async def measure_worker_kill(trial: Trial, after_tokens: int) -> list[Figure]:
    """Kill the daemon's workers `after_tokens` into a reply, and measure its longest pause.

    They get SIGKILL. A server that is reached over HTTP gives an empty list.
    """
    if not isinstance(trial.target, SocketTarget):
        return []
    timing = Timing()
    reply = asyncio.create_task(
        trial.send(trial.make_request(CHAT_PROMPT, after_tokens + REPLY), timing)
    )
    while len(timing.times_s) < after_tokens and not reply.done():
        await asyncio.sleep(0.005)
    for worker in (await trial.target.client.status()).workers:
        if worker.pid:
            os.kill(worker.pid, signal.SIGKILL)
    return [Figure("longest gap", 1000 * max((await reply).gaps_s), "ms")]


async def measure_round_trips(trial: Trial, tokens: int) -> list[Figure]:
    """Measure the mean time of a request for no tokens, and of a local ring's write and read.

    The prompt and the write each hold `tokens` tokens. A server that is reached over HTTP gives an
    empty list.
    """
    if not isinstance(trial.target, SocketTarget):
        return []
    began_s = time.perf_counter()
    for _ in range(_ROUND_TRIPS):
        await (await trial.target.client.generate([1] * tokens, max_tokens=0)).result()
    socket_s = time.perf_counter() - began_s

    shape = new_shape(16, tokens)
    with closing(create_segment(ring_bytes(shape))) as segment:
        writer = RingWriter(shape, Region.shared(segment.write_fd, writable=True))
        reader = RingReader(shape, Region.shared(segment.read_fd, writable=False))
    began_s = time.perf_counter()
    for _ in range(_ROUND_TRIPS):
        reader.read_tokens(writer.write_tokens([1] * tokens))
        writer.release()
    ring_s = time.perf_counter() - began_s
    return [
        Figure("socket, an empty request", 1e6 * socket_s / _ROUND_TRIPS, "us"),
        Figure("ring, a write and a read", 1e6 * ring_s / _ROUND_TRIPS, "us"),
    ]


async def measure_embedding(trial: Trial, passages: int) -> list[Figure]:
    """Measure how fast this many passages of mixed length are embedded."""
    seconds = await trial.embed(trial.random_passages(passages))
    return [Figure("embedding", passages / seconds, "passages/s")]


async def measure_queries(trial: Trial, queries: int) -> list[Figure]:
    """Measure the time to embed a query of eight words, over this many, one after another."""
    seconds = [await trial.embed([query]) for query in trial.random_passages(queries, 8)]
    return percentile_figures("one query", seconds)


async def measure_chat_behind_indexing(trial: Trial, passages: int) -> list[Figure]:
    """Measure interactive chats' first tokens while passages are embedded in the background.

    The server must have a chat model and an embedding model, and choose between them itself.
    """

    async def first_token_s() -> float:
        await asyncio.sleep(trial.rng.uniform(*_CHAT_PAUSE_S))
        return (await trial.send(trial.make_request(CHAT_PROMPT, 4, "interactive"))).first_token_s

    idle = [await first_token_s() for _ in range(_IDLE_CHATS)]
    indexing = asyncio.create_task(trial.embed(trial.random_passages(passages), "background"))
    busy = [await first_token_s()]
    while not indexing.done():
        busy.append(await first_token_s())
    return [
        *percentile_figures("first token", busy),
        *(
            Figure(f"first token p{n}, over idle", percentile(busy, n) / percentile(idle, n), "x")
            for n in (50, 95)
        ),
        Figure("embedding", passages / await indexing, "passages/s"),
    ]


@dataclass(frozen=True)
class Workload:
    """This entry of `WORKLOADS` is one benchmark: its measuring function, default size and title.

    The size is the function's one integer, such as a count of tokens or streams.
    """

    run: Callable[[Trial, int], Awaitable[list[Figure]]]
    default_size: int
    title: str  # a format, which takes the size
    generates: bool = True  # it needs a chat model
    embeds: bool = False  # it needs an embedding model


WORKLOADS = {
    "prefill": Workload(measure_prefill, 1000, "Prefill of {:,} tokens"),
    "decode": Workload(measure_decode, 1, "Streams: {}"),
    "deep": Workload(measure_decode_at_depth, 2000, "Decode at depth {:,}"),
    "repeat": Workload(
        measure_repetitive_reply, 64, "A reply that repeats {} tokens of its prompt"
    ),
    "poisson": Workload(measure_poisson_arrivals, 2, "Poisson arrivals, {} a second"),
    "chat": Workload(measure_chat_behind_agents, 8, "Chat behind {} agents"),
    "prefix": Workload(measure_shared_prefix, 32, "{} requests sharing 2,000 tokens"),
    "kill": Workload(measure_worker_kill, 16, "Worker killed after {} tokens"),
    "trips": Workload(measure_round_trips, 1, "Round trips, tokens: {}"),
    "embed": Workload(measure_embedding, 1000, "Embedding {:,} passages", False, True),
    "query": Workload(measure_queries, 200, "Embedding {:,} queries in turn", False, True),
    "index": Workload(
        measure_chat_behind_indexing, 10000, "Chat behind indexing {:,} passages", embeds=True
    ),
}
