"""A request as the scheduler sees it: tokens and settings, which can be put on any worker."""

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
    shape: RingShape
    read_fd: int


class AllowedDraw(NamedTuple):
    number: int
    mask: RingRef


@dataclass(eq=False, slots=True)
class Job:
    settings: LaneSettings
    priority: Priority
    client: Hashable  # lanes are shared fairly among these
    cache_domain: str  # prefixes are shared only within one
    arrived_s: float
    score_from: int | None = None  # the first prompt token whose log-probability is still owed
    logits_slots: int = 0
    released_rows: int = 0
    paused: bool = False  # its client is not reading
    masks: MaskRing | None = None  # if another process gives the mask for each draw
    draw: AllowedDraw | None = None  # the next, once its mask has come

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
        """The prompt and the reply so far."""
        return self._tokens[: self.length]

    @property
    def generated(self) -> int:
        return self.length - self.settings.prompt_tokens

    @property
    def last_length(self) -> int:
        """The longest that its sequence may get, until the client releases more logits."""
        reply = self.settings.max_tokens
        if self.logits_slots:
            reply = min(reply, self.released_rows + self.logits_slots)
        return self.settings.prompt_tokens + reply - 1

    def length_after(self, lookahead: int) -> int:
        """Return its sequence's length once its known tokens and `lookahead` more are computed."""
        return min(self.length + lookahead, self.last_length)

    @property
    def blocked(self) -> bool:
        """Whether it waits for its client, or can compute no more without a mask."""
        if self.masks:  # after its last draw, it stays until the masks' maker has dealt with that
            return self.draw is None and self.furthest >= min(self.length, self.last_length)
        return self.paused or (self.logits_slots > 0 and self.length > self.last_length)

    @property
    def reusable(self) -> Tokens:
        """The tokens that may come from the cache: those whose logits nobody needs."""
        return self._tokens[: (self.score_from or self.length) - 1]

    def scored(self, count: int) -> None:
        if self.score_from:
            self.score_from += count
            if self.score_from == self.settings.prompt_tokens:
                self.score_from = None

    def append(self, tokens: Sequence[int]) -> None:
        end = self.length + len(tokens)
        if end > len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, end + end // 2 - len(self._tokens)))
        self._tokens[self.length : end] = tokens
        self.length = end


def common_prefix(a: Tokens, b: Tokens) -> int:
    size = min(len(a), len(b))
    if not size or a[0] != b[0]:
        return 0
    first_difference = int((a[:size] != b[:size]).argmax())
    return first_difference or size
