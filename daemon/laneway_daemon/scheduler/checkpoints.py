"""A sequence with a state cannot be cut, so its lane leaves checkpoints where prompts may part.

A checkpoint is a fork of the whole sequence at that length. It shares the sequence's pages, and is
an entry of the prefix cache like any other.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laneway_daemon.scheduler.job import Job

NEAR_TOKENS = 256  # a prompt that leaves an old one near its end computes at most this many again
_LEAST_GAP = 32  # fewer tokens are not worth a state, nor the end of a step
_EVEN_SPACINGS = 16  # further back, an edit costs at most as many tokens again as follow it
_SLIM_CHANCE = 1 / 32  # of a checkpoint at no particular place, so those are thinned out first


class Checkpoint(NamedTuple):
    """This is a length at which a lane will leave a checkpoint, and the chance of its use."""

    length: int
    chance: float = 1.0


def plan_checkpoints(job: Job, start: int, parting: int) -> list[Checkpoint]:
    """Return the checkpoints, in order, of a lane that starts at `start`. The last is its reply's.

    `parting` is where the job's tokens leave those of the most similar sequence in the cache.
    """
    chosen = [Checkpoint(start)]
    for candidate in _candidates(job, parting):
        gaps = [candidate.length - other.length for other in chosen]
        if min((gap for gap in gaps if gap >= 0), default=0) >= _LEAST_GAP:
            chosen.append(candidate)
    return [*sorted(chosen[1:]), next_reply_checkpoint(job, job.length)]


def _candidates(job: Job, parting: int) -> Iterator[Checkpoint]:
    """Yield the places at which a later prompt may part from this one, likeliest first.

    The tokens that close messages show the end of the system prompt, and the start and end of the
    last message.
    """
    end = job.length - 1
    closed = (np.flatnonzero(np.isin(job.tokens[:end], job.message_ends)) + 1).tolist()
    yield from map(Checkpoint, [*closed[:1], *closed[-2:], parting, end])
    distance = spacing = NEAR_TOKENS - _LEAST_GAP  # one may give way to another just before it
    while distance < end:
        yield Checkpoint(end - distance, _SLIM_CHANCE)
        distance += spacing if distance < _EVEN_SPACINGS * NEAR_TOKENS else distance


def next_reply_checkpoint(job: Job, computed: int) -> Checkpoint:
    """Return the first checkpoint in a reply after `computed` tokens.

    A next turn may not extend the reply exactly, if a stop string cut it or a template trims it.
    """
    prompt = job.settings.prompt_tokens
    length = prompt + (max(computed - prompt, 0) // NEAR_TOKENS + 1) * NEAR_TOKENS
    return Checkpoint(length, _SLIM_CHANCE)
