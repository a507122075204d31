"""The workloads. Each fixes its prompt and reply lengths, and gives its headline figure first."""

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
from laneway_bench.targets import SocketTarget, Trace
from laneway_bench.trial import Figure, Trial, duration_s, gaps, percentile, percentiles

SHORT_PROMPT = 16
REPLY = 128
CHAT_PROMPT, CHAT_REPLY = 32, 64
LONG_PROMPT = 2000
_AGENTS_HEAD_START_S = 1.0
_POISSON_REQUESTS = 40
_ROUND_TRIPS = 1000


async def prefill(trial: Trial, tokens: int) -> list[Figure]:
    seconds = (await trial.run(trial.ask(tokens, 1))).first_token_s
    return [
        Figure("prefill", tokens / seconds, "tokens/s"),
        Figure("first token", 1000 * seconds, "ms"),
    ]


async def decode(trial: Trial, streams: int) -> list[Figure]:
    traces = await asyncio.gather(
        *(trial.run(trial.ask(SHORT_PROMPT, REPLY)) for _ in range(streams))
    )
    first_token_s = statistics.median(trace.first_token_s for trace in traces)
    return [
        Figure("throughput", streams * REPLY / duration_s(traces), "tokens/s"),
        Figure("first token", 1000 * first_token_s, "ms"),
        *gaps(traces),
    ]


async def deep(trial: Trial, depth: int) -> list[Figure]:
    trace = await trial.run(trial.ask(depth, CHAT_REPLY))
    return [
        Figure("decode", trace.decode_rate, "tokens/s"),
        Figure("prefill", depth / trace.first_token_s, "tokens/s"),
    ]


async def repeat(trial: Trial, period: int) -> list[Figure]:
    """A greedy reply to a passage that has come three times, which a model then copies."""
    trace = await trial.run(replace(trial.ask(trial.tokens(period) * 3, REPLY), temperature=0))
    return [Figure("decode", trace.decode_rate, "tokens/s")]


async def poisson(trial: Trial, per_second: int) -> list[Figure]:
    """Open loop: a request is timed from when it was due, however late it could be sent."""
    due_s, tasks = time.perf_counter(), []
    for _ in range(_POISSON_REQUESTS):
        due_s += trial.rng.expovariate(per_second)
        await asyncio.sleep(due_s - time.perf_counter())
        tasks.append(asyncio.create_task(trial.run(trial.ask(64, 32), Trace(due_s))))
    traces = await asyncio.gather(*tasks)
    tokens = sum(trace.tokens for trace in traces)
    return [
        *percentiles("first token", [trace.first_token_s for trace in traces]),
        *gaps(traces),
        Figure("throughput", tokens / duration_s(traces), "tokens/s"),
    ]


async def chat_behind_agents(trial: Trial, agents: int) -> list[Figure]:
    async def computed_tokens() -> int:
        if not isinstance(trial.target, SocketTarget):
            return 0
        return (await trial.target.client.status()).totals.computed_tokens

    idle = await trial.run(trial.ask(CHAT_PROMPT, CHAT_REPLY, "interactive"))
    await asyncio.sleep(2.5)  # or the agents would start on the short steps that follow a chat
    batch = asyncio.gather(
        *(trial.run(trial.ask(LONG_PROMPT, 16, "background")) for _ in range(agents))
    )
    await asyncio.sleep(_AGENTS_HEAD_START_S)
    before = await computed_tokens()
    chat = await trial.run(trial.ask(CHAT_PROMPT, CHAT_REPLY, "interactive"))
    by_agents = await computed_tokens() - before - (CHAT_PROMPT + CHAT_REPLY - 1)
    traces = await batch
    gap_s = percentile(chat.gaps_s, 95)
    figures = [
        Figure("first token", 1000 * chat.first_token_s, "ms"),
        Figure("first token, over idle", chat.first_token_s / idle.first_token_s, "x"),
        Figure("token gap p95", 1000 * gap_s, "ms"),
        Figure("token gap p95, over idle", gap_s / percentile(idle.gaps_s, 95), "x"),
        Figure("agents, whole run", agents * LONG_PROMPT / duration_s(traces), "tokens/s"),
    ]
    if isinstance(trial.target, SocketTarget):
        figures.append(
            Figure("agents, during the chat", by_agents / duration_s([chat]), "tokens/s")
        )
    return figures


async def shared_prefix(trial: Trial, requests: int) -> list[Figure]:
    opening = trial.tokens(LONG_PROMPT)
    asks = [trial.ask(opening + trial.tokens(8), 16) for _ in range(requests)]
    traces = await asyncio.gather(*map(trial.run, asks))
    computed = sum(len(ask.prompt) for ask in asks) - sum(trace.cached_tokens for trace in traces)
    return [
        Figure("all done", duration_s(traces), "s"),
        Figure("prompt tokens computed", computed, "tokens"),
    ]


async def worker_kill(trial: Trial, after_tokens: int) -> list[Figure]:
    """Sends SIGKILL to the daemon's workers."""
    if not isinstance(trial.target, SocketTarget):
        return []
    trace = Trace()
    reply = asyncio.create_task(trial.run(trial.ask(CHAT_PROMPT, after_tokens + REPLY), trace))
    while len(trace.times_s) < after_tokens and not reply.done():
        await asyncio.sleep(0.005)
    for worker in (await trial.target.client.status()).workers:
        if worker.pid:
            os.kill(worker.pid, signal.SIGKILL)
    return [Figure("longest gap", 1000 * max((await reply).gaps_s), "ms")]


async def round_trips(trial: Trial, tokens: int) -> list[Figure]:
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


@dataclass(frozen=True)
class Kind:
    run: Callable[[Trial, int], Awaitable[list[Figure]]]
    size: int
    title: str


KINDS = {
    "prefill": Kind(prefill, 1000, "Prefill of {:,} tokens"),
    "decode": Kind(decode, 1, "Streams: {}"),
    "deep": Kind(deep, 2000, "Decode at depth {:,}"),
    "repeat": Kind(repeat, 64, "A reply that repeats {} tokens of its prompt"),
    "poisson": Kind(poisson, 2, "Poisson arrivals, {} a second"),
    "chat": Kind(chat_behind_agents, 8, "Chat behind {} agents"),
    "prefix": Kind(shared_prefix, 32, "{} requests sharing 2,000 tokens"),
    "kill": Kind(worker_kill, 16, "Worker killed after {} tokens"),
    "trips": Kind(round_trips, 1, "Round trips, tokens: {}"),
}
