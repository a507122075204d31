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
    """This names the ring in which a controller's process writes token masks for a worker.

    It holds the ring's shape and a descriptor to read it. A mask says which tokens may be sampled.
    """

    shape: RingShape
    read_fd: int


class AllowedDraw(NamedTuple):
    """This is a controller's permission for a job to sample one more token.

    It holds the number of that draw, and a reference to its token mask in the job's `MaskRing`.
    """

    number: int
    mask: RingRef


@dataclass(eq=False, slots=True)
class Job:
    """A job holds the tokens, settings, priority and progress that a `Scheduler` works with.

    `RequestHandle` makes one for a request, and a controller has one for each branch. It holds no
    KV, so it outlasts a preemption or a worker's death and can move to another worker.
    """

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
    message_ends: Sequence[int] = ()  # the tokens with which the model's template closes a message
    indivisible: bool = False  # its tokens are computed in one step, and share no prefix
    conversation: str = ""  # the tag of the stored conversation whose turn it is

    length: int = 0
    furthest: int = 0  # the most tokens that any worker has computed for it
    progress_s: float = 0.0  # when it arrived, or last had a step
    strikes: int = 0  # worker deaths that it may have caused, since `furthest` grew
    solo_deaths: int = 0  # those of them in which it ran alone
    lane_given_s: float | None = None  # when it first got a lane
    cached_tokens: int = 0
    disk_cached_tokens: int = 0
    repeated_tokens: int = 0  # how much of its prompt an earlier one had
    unfinished_reads: int = 0  # from the disk cache, since the last that came to an end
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
        """Return the most tokens whose KV a worker may compute for this job.

        That is the prompt and `max_tokens`, less the last token, which is never fed back. A job
        that sends logits is also limited by the room in its logits ring, until the client releases
        more.
        """
        reply = self.settings.max_tokens
        if self.logits_slots:
            reply = min(reply, self.released_rows + self.logits_slots)
        return self.settings.prompt_tokens + reply - 1

    def length_after(self, lookahead: int) -> int:
        """Return the job's token count plus `lookahead`, but no more than `last_length`."""
        return min(self.length + lookahead, self.last_length)

    @property
    def blocked(self) -> bool:
        """Return whether the job cannot run until its client or its controller acts.

        It is blocked while it is paused or its logits ring is full. A job with a controller is
        blocked only while it has nothing to compute before its next token mask comes.
        """
        if self.masks:  # even after its last draw, such a job waits until it is removed
            return self.draw is None and self.furthest >= min(self.length, self.last_length)
        return self.paused or (self.logits_slots > 0 and self.length > self.last_length)

    @property
    def reusable(self) -> Tokens:
        """Return the job's leading tokens whose KV may be taken from the prefix cache.

        That leaves out the last token, and any whose logits are still needed to score the prompt.
        """
        return self._tokens[: 0 if self.indivisible else (self.score_from or self.length) - 1]

    def record_scored(self, count: int) -> None:
        """Record that the log-probabilities of `count` more prompt tokens have been computed."""
        if self.score_from:
            self.score_from += count
            if self.score_from == self.settings.prompt_tokens:
                self.score_from = None

    def append(self, tokens: Sequence[int] | Tokens) -> None:
        """Add tokens to the end of the job, growing its buffer if need be."""
        end = self.length + len(tokens)
        if end > len(self._tokens):
            room = np.zeros(end + end // 2 - self.length, np.uint32)
            self._tokens = np.concatenate([self.tokens, room])
        self._tokens[self.length : end] = tokens
        self.length = end


def common_prefix(a: Tokens, b: Tokens) -> int:
    """Return how many tokens two arrays share at their start."""
    size = min(len(a), len(b))
    if not size or a[0] != b[0]:
        return 0
    first_difference = int((a[:size] != b[:size]).argmax())
    return first_difference or size
