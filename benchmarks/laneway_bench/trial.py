"""A trial sends a workload's requests, and their timings become figures."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from typing import Literal

import numpy as np

from laneway_abi.protocol.options import Priority
from laneway_bench.targets import BenchError, BenchRequest, Target, Timing

USUAL_TOKEN_IDS = range(1000, 30000)  # past the control and byte tokens of common vocabularies
LOW_TOKEN_IDS = range(16, 256)  # these fit even a vocabulary of bytes alone
PASSAGES_AT_ONCE = 1000  # as LangChain sends them


@dataclass(frozen=True)
class Figure:
    """This is one measured value that a workload returns, such as a throughput, with its unit."""

    name: str
    value: float
    unit: Literal["tokens/s", "passages/s", "ms", "us", "s", "x", "tokens"]


class Trial:
    """A trial makes and sends the random prompts for one run of one workload on one server.

    The prompts come from `seed`, so every server gets the same ones in a round, and no prompt comes
    twice by chance.
    """

    def __init__(self, target: Target, seed: str, token_ids: range) -> None:
        self.target, self._token_ids = target, token_ids
        self.rng = random.Random(seed)

    def random_tokens(self, count: int) -> list[int]:
        """Return `count` token ids, drawn by this trial's seeded generator."""
        return self.rng.choices(self._token_ids, k=count)

    def random_passages(self, count: int, most_words: int = 160) -> list[str]:
        """Return passages of English, of lengths that are spread evenly up to `most_words`."""
        words = _english_words()
        starts = self.rng.choices(range(len(words) - most_words), k=count)
        return [" ".join(words[at : at + self.rng.randint(8, most_words)]) for at in starts]

    async def embed(self, texts: list[str], priority: Priority = "normal") -> float:
        """Have the texts embedded, `PASSAGES_AT_ONCE` at a time, and return the seconds taken."""
        began_s = time.perf_counter()
        for start in range(0, len(texts), PASSAGES_AT_ONCE):
            batch = texts[start : start + PASSAGES_AT_ONCE]
            if (count := await self.target.embed(batch, priority)) != len(batch):
                raise BenchError(f"{len(batch)} texts gave {count} vectors")
        return time.perf_counter() - began_s

    def make_request(
        self, prompt: int | list[int], reply_tokens: int, priority: Priority = "normal"
    ) -> BenchRequest:
        """Return a request whose prompt is the given tokens, or that number of random ones."""
        tokens = self.random_tokens(prompt) if isinstance(prompt, int) else prompt
        return BenchRequest(tokens, reply_tokens, self.rng.getrandbits(31), priority)

    async def send(self, request: BenchRequest, timing: Timing | None = None) -> Timing:
        """Send a request to the server, wait for the whole reply, and return its `Timing`.

        It raises `BenchError` unless the reply has exactly `reply_tokens` tokens, since another
        length would make the comparison unfair.
        """
        timing = timing or Timing()
        await self.target.complete(request, timing)
        if timing.tokens != request.reply_tokens:
            raise BenchError(
                f"a reply has {timing.tokens} tokens, not {request.reply_tokens}; does the server "
                "take ignore_eos?"
            )
        return timing


@cache
def _english_words() -> list[str]:
    """Return the short words of Python's language reference, which every Python has, in order."""
    words = " ".join(topics.values()).split()
    return [word for word in words if word.isalpha() and len(word) < 10]


def percentile(values: Sequence[float], rank: float) -> float:
    """Return the percentile of `values` at a `rank` from 0 to 100."""
    return float(np.percentile(values, rank))


def percentile_figures(name: str, seconds: Sequence[float]) -> list[Figure]:
    """Return the 50th, 95th and 99th percentiles of some durations, as figures in milliseconds."""
    return [
        Figure(f"{name} p{rank}", 1000 * percentile(seconds, rank), "ms") for rank in (50, 95, 99)
    ]


def gap_figures(timings: Sequence[Timing]) -> list[Figure]:
    """Return the 50th, 95th and 99th percentiles, in ms, of the gaps between streamed events.

    The gaps of all these replies are pooled. An event usually holds one token, but may hold
    several.
    """
    return percentile_figures("token gap", [gap for timing in timings for gap in timing.gaps_s])


def duration_s(timings: Sequence[Timing]) -> float:
    """Return the time from when the first request was due to the end of the last reply."""
    return max(timing.times_s[-1] for timing in timings) - min(timing.due_s for timing in timings)
