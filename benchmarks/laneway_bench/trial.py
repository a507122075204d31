"""One round of one workload on one target, and the figures that it gives."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from laneway_abi.protocol.options import Priority
from laneway_bench.targets import Ask, BenchError, Target, Trace

USUAL_TOKEN_IDS = range(1000, 30000)  # past the control and byte tokens of common vocabularies
LOW_TOKEN_IDS = range(16, 256)  # these fit even a vocabulary of bytes alone


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: Literal["tokens/s", "ms", "us", "s", "x", "tokens"]


class Trial:
    """Every target gets the same prompts in a round, and no prompt comes twice by chance."""

    def __init__(self, target: Target, seed: str, token_ids: range) -> None:
        self.target, self._token_ids = target, token_ids
        self.rng = random.Random(seed)

    def tokens(self, count: int) -> list[int]:
        return self.rng.choices(self._token_ids, k=count)

    def ask(self, prompt: int | list[int], reply_tokens: int, priority: Priority = "normal") -> Ask:
        tokens = self.tokens(prompt) if isinstance(prompt, int) else prompt
        return Ask(tokens, reply_tokens, self.rng.getrandbits(31), priority)

    async def run(self, ask: Ask, trace: Trace | None = None) -> Trace:
        """A reply of another length would make the comparison unfair, so it is an error."""
        trace = trace or Trace()
        await self.target.complete(ask, trace)
        if trace.tokens != ask.reply_tokens:
            raise BenchError(
                f"a reply has {trace.tokens} tokens, not {ask.reply_tokens}; does the server take "
                "ignore_eos?"
            )
        return trace


def percentile(values: Sequence[float], rank: float) -> float:
    return float(np.percentile(values, rank))


def percentiles(name: str, seconds: Sequence[float]) -> list[Figure]:
    return [
        Figure(f"{name} p{rank}", 1000 * percentile(seconds, rank), "ms") for rank in (50, 95, 99)
    ]


def gaps(traces: Sequence[Trace]) -> list[Figure]:
    return percentiles("token gap", [gap for trace in traces for gap in trace.gaps_s])


def duration_s(traces: Sequence[Trace]) -> float:
    return max(trace.times_s[-1] for trace in traces) - min(trace.due_s for trace in traces)
