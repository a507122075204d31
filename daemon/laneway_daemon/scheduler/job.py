"""A job is a request as the scheduler sees it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laneway_abi.processes.plans import LaneSettings
from laneway_abi.protocol.options import Priority
from laneway_abi.shared_memory.references import RingRef, RingShape

Tokens = NDArray[np.uint32]


class MaskRing(NamedTuple):
    """A mask ring carries a job's external masks from the process that makes them to a worker."""

    shape: RingShape
    read_fd: int


class AllowedDraw(NamedTuple):
    """An allowed draw lets a job with external masks sample one token, under the given mask."""

    number: int
    mask: RingRef


@dataclass(eq=False, slots=True)
class Job:
    """A job holds a request's tokens, settings and progress, and can be put on any worker."""

    settings: LaneSettings
    priority: Priority
    client: Hashable  # lanes are shared fairly among these
    cache_domain: str  # prefixes are shared only within one
    arrived_s: float
    score_from: int | None = None  # the first prompt token whose log-probability is still owed
    logits_slots: int = 0  # the size of its logits ring, or 0 if it sends no logits
    released_rows: int = 0  # how many tokens' logits its client has finished with
    paused: bool = False  # its client is not reading
    masks: MaskRing | None = None  # if another process gives the mask for each draw
    draw: AllowedDraw | None = None  # the next draw, once its mask has come

    length: int = 0
    furthest: int = 0  # the most tokens that any worker has computed for it
    progress_s: float = 0.0  # when it arrived, or last had a step
    strikes: int = 0  # worker deaths that it may have caused, since `furthest` grew
    solo_deaths: int = 0  # those of them in which it ran alone
    lane_given_s: float | None = None  # when it first got a lane
    cached_tokens: int = 0
    _tokens: Tokens = field(default_factory=lambda: np.empty(0, np.uint32))

    def __post_init__(self) -> None:
        self.progress_s = self.arrived_s

    @property
    def tokens(self) -> Tokens:
        """Return the prompt and the reply so far."""
        return self._tokens[: self.length]

    @property
    def generated(self) -> int:
        """Return the number of tokens in the reply so far."""
        return self.length - self.settings.prompt_tokens

    @property
    def last_length(self) -> int:
        """Return the longest that the job's sequence may get.

        A reply's last token is never computed. A job that sends logits is also held to what its
        ring has room for, until the client releases more.
        """
        reply = self.settings.max_tokens
        if self.logits_slots:
            reply = min(reply, self.released_rows + self.logits_slots)
        return self.settings.prompt_tokens + reply - 1

    def length_after(self, lookahead: int) -> int:
        """Return the sequence's length once the known tokens and `lookahead` more are computed."""
        return min(self.length + lookahead, self.last_length)

    @property
    def blocked(self) -> bool:
        """Return whether the job waits for its client, or can compute no more without a mask."""
        if self.masks:  # even after its last draw, such a job waits until it is removed
            return self.draw is None and self.furthest >= min(self.length, self.last_length)
        return self.paused or (self.logits_slots > 0 and self.length > self.last_length)

    @property
    def reusable(self) -> Tokens:
        """Return the tokens that may come from the cache: those whose logits nobody needs."""
        return self._tokens[: (self.score_from or self.length) - 1]

    def record_scored(self, count: int) -> None:
        """Record that the log-probabilities of `count` more prompt tokens have been computed."""
        if self.score_from:
            self.score_from += count
            if self.score_from == self.settings.prompt_tokens:
                self.score_from = None

    def append(self, tokens: Sequence[int]) -> None:
        """Add tokens to the end of the job, growing its buffer if need be."""
        end = self.length + len(tokens)
        if end > len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, end + end // 2 - len(self._tokens)))
        self._tokens[self.length : end] = tokens
        self.length = end


def common_prefix(a: Tokens, b: Tokens) -> int:
    """Return how many tokens two arrays share at their start."""
    size = min(len(a), len(b))
    if not size or a[0] != b[0]:
        return 0
    first_difference = int((a[:size] != b[:size]).argmax())
    return first_difference or size
