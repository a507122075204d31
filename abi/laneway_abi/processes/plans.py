"""These messages pass between a daemon and a worker. They hold references, never tokens."""

from bisect import bisect_right
from math import ceil
from typing import Literal

from msgspec import Struct

from laneway_abi.model_spec import ModelSpec
from laneway_abi.protocol.options import Stage
from laneway_abi.shared_memory.references import RingRef, RingShape, TokenRef

LaneEnd = Literal["eos", "length", "stop_token", "failed"]

# Beyond one for each lane, a step has at most this many rows of logits or appended tokens.
EXTRA_ROWS = 64


def step_slots(lanes: int) -> int:
    """Return the most slots of the token-out ring that one step can fill, with this many lanes.

    That counts both the tokens and their log-probabilities.
    """
    return 2 * (lanes + EXTRA_ROWS)


class Load(Struct, frozen=True, tag="load"):
    """The daemon sends this to a new worker first, to say which model to run and how.

    It comes with four descriptors: the token-in ring, the token-out ring, the `Signals` and the
    weights. Then come its copier's socket, with `copies`, and a draft model's weights, with
    `drafts`. The worker answers `Loaded` or `LoadFailed`.
    """

    protocol: int
    model: ModelSpec
    gguf_paths: list[str]  # by which the worker opens a GGUF's files; none for the native engine
    threads: int
    decode_threads: int
    lanes: int
    prefill_chunk: int
    speculate: bool
    kv_budget_bytes: int  # for the pool, unless the model's spec gives its size
    token_in: RingShape
    token_out: RingShape
    pool_pages: int | None = None  # for a replacement, which gets the pool of the first worker
    experts_fit: bool = True  # in memory, all at once
    copies: bool = False  # sequences to and from the disk cache
    drafts: bool = False  # with a second, small model
    decode_choices: list[int] = []  # thread counts to time; none if `decode_threads` is fixed
    thread_cpus: list[list[int]] = []  # where each of the native engine's threads may run

    @property
    def max_rows(self) -> int:
        """Return the most tokens that one step may compute, over all its lanes."""
        return self.prefill_chunk + self.lanes + EXTRA_ROWS


class StateCost(Struct, frozen=True):
    """This says what a sequence holds besides its KV pages, in the bytes of as many pages.

    That is a recurrent state, and the last pages of any layers that keep only a window.
    """

    recurrent: int = 0
    window_pages: int = 0  # the most that a sequence holds
    window_weight: float = 0.0  # the size of one of them, in pages

    def __bool__(self) -> bool:
        return bool(self.recurrent or self.window_pages)

    def at_rest(self, pages: int) -> int:
        """Return the cost for a sequence that has this many KV pages."""
        window = ceil(self.window_weight * min(pages, self.window_pages))
        return self.recurrent + window if pages else 0

    def running(self, pages: int) -> int:
        """Return the cost during a step, which writes a second recurrent state beside the first."""
        return self.at_rest(pages) + self.recurrent if pages else 0

    def most_pages(self, capacity: int) -> int:
        """Return the most KV pages to which one sequence can grow, within `capacity` pages."""
        return bisect_right(range(1, capacity + 1), capacity, key=lambda n: n + self.running(n))


class EngineInfo(Struct, frozen=True):
    """A worker sends this in `Loaded`, to describe its model, its KV pool and what it can do."""

    fingerprint: str  # of all that decides the logits
    kernels: str
    weights: str
    vocabulary: int
    context: int
    page_tokens: int
    pages: int
    lanes: int  # may be fewer than were asked for
    max_sequences: int
    kv_bytes: int  # when the pool is full
    attention_parity: float  # the depth at which a token's attention costs as much as the rest
    can_cut: bool = True  # or a sequence is only ever extended, forked whole, or dropped
    can_undo: bool = True  # the latest step's tokens can be cut off, even if no others can
    forks_share: bool = True  # or a fork takes pages of its own
    reproducible: bool = True  # logits are equal bit for bit, whatever else is in a step
    state: StateCost = StateCost()  # counts against `pages`
    whole_inputs: bool = False  # a step must have all of a sequence's tokens, or none
    device: str = ""  # the GPUs that it computes on, if any

    @property
    def longest(self) -> int:
        """Return the most tokens that the pool has room for in one sequence."""
        return self.state.most_pages(self.pages) * self.page_tokens


class Fork(Struct, frozen=True, tag="fork"):
    """This edit in a `Plan` starts the sequence `target` as the first `length` tokens of `source`.

    An engine whose forks share pages copies only a last, partial page.
    """

    source: int
    target: int
    length: int


class Cut(Struct, frozen=True, tag="cut"):
    """This edit in a `Plan` has the worker shorten a sequence to its first `length` tokens."""

    sequence: int
    length: int


class Drop(Struct, frozen=True, tag="drop"):
    """This edit in a `Plan` has the worker delete a sequence and give up its pages."""

    sequence: int


class Reserve(Struct, frozen=True, tag="reserve"):
    """This edit in a `Plan` lengthens a sequence, with KV that the copier is to read from disk."""

    sequence: int
    length: int


class ReleaseMemory(Struct, frozen=True, tag="release_memory"):
    """This edit in a `Plan` has the worker give the memory of its free pages back to Linux."""


SequenceEdit = Fork | Cut | Drop | Reserve | ReleaseMemory


class InputMarks(Struct, frozen=True, array_like=True):
    """These are the places in an embedding model's or reranker's input at which its parts start."""

    second_text: int = 0  # of a pair, if the model tells the two apart
    first_pooled: int = 0


class ReasoningLimit(Struct, frozen=True):
    """A lane appends `forced` once its reasoning has had so many `tokens` without closing."""

    tokens: int
    opening: str  # with which a reply that reasons begins, or "" if its prompt has opened it
    closing: str
    forced: list[int]


class LaneSettings(Struct, frozen=True):
    """These settings tell a worker how to sample, constrain and end the reply in one lane.

    The daemon sends them in `Open`. With the lane's tokens so far, they decide every later token.
    """

    prompt_tokens: int
    max_tokens: int
    chain: list[Stage] = []
    seed: int = 0
    branch: int = 0
    eos_tokens: list[int] = []
    stop_tokens: list[int] = []
    logprobs: int | None = None
    grammar: str | None = None  # in llguidance's JSON form
    external_masks: bool = False  # each draw waits for an AllowDraw
    marks: InputMarks | None = None  # if given, the reply is one pooled row in place of a token
    reasoning_limit: ReasoningLimit | None = None
    bounds_numbers: bool = False  # the grammar is from JSON Schemas, whose numbers have no end

    @property
    def needs_spellings(self) -> bool:
        """Return whether the lane's hook must know the bytes of each token."""
        return bool(self.grammar or self.reasoning_limit)


class Open(Struct, frozen=True, tag="open"):
    """This edit in a `Plan` starts a lane, on the sequence whose number is also `lane`.

    If the lane has a logits ring, the ring's descriptor comes with the plan.
    """

    lane: int
    tokens: list[TokenRef]
    settings: LaneSettings
    score_from: int | None  # report log-probabilities for the prompt's tokens from this index
    logits: RingShape | None


class Close(Struct, frozen=True, tag="close"):
    """This edit in a `Plan` ends a lane, and leaves its sequence in place until a `Drop`."""

    lane: int


class Run(Struct, frozen=True, array_like=True):
    """This entry of a `Plan` lets one lane compute during the tick, up to `until` tokens in all."""

    lane: int
    until: int  # the sequence may grow to this length
    urgent: bool
    held_rows: int = 0  # logits that the client has yet to release


class Spellings(Struct, frozen=True):
    """The daemon sends a worker these bytes of every token, for it to match against grammars.

    They come in the `Plan` that has the worker's first grammar, with the special tokens' ids.
    """

    token_bytes: list[bytes]  # empty for a control token
    whole_tokens: list[int]  # those that a tokenizer matches whole, such as <tool_call>
    eos_tokens: list[int]


class Plan(Struct, frozen=True, tag="plan"):
    """The daemon sends this to start a tick: `edits` to sequences and lanes, then lanes to run.

    It also frees every slot of the token-out ring, as its `TickEnded` does for the token-in ring.
    """

    yield_requested: int
    edits: list[SequenceEdit | Open | Close]
    runs: list[Run]  # most deserving first
    one_step: bool
    spellings: Spellings | None = None  # with a worker's first lane that needs them


class AttachMasks(Struct, frozen=True, tag="attach_masks"):
    """The daemon sends this to give a newly opened lane the ring of its controller's token masks.

    The ring's descriptor comes with it.
    """

    lane: int
    shape: RingShape


class AllowDraw(Struct, frozen=True, tag="steer"):
    """The daemon sends this to let a lane draw its next token, under a controller's token mask.

    It may come during a tick.
    """

    lane: int
    draw: int  # its number
    mask: RingRef


class Loaded(Struct, frozen=True, tag="loaded"):
    """A worker sends this once it has loaded the model and is ready for plans."""

    info: EngineInfo
    confined: bool


class LoadFailed(Struct, frozen=True, tag="load_failed"):
    """A worker sends this, and then exits, if it cannot load the model."""

    reason: str


class LaneStep(Struct, array_like=True):
    """This entry of `Stepped` reports what one step computed and generated in one lane.

    Tokens, scores and logits are references to rings' slots. A slot of scores holds float32
    log-probabilities, the token's own and then the likeliest tokens', followed by the latter's ids.
    """

    lane: int
    computed: int
    tokens: list[TokenRef] = []
    scores: list[TokenRef] = []
    prompt_scores: list[TokenRef] = []
    logits: list[RingRef] = []
    end: LaneEnd | None = None
    failure: str = ""
    pooled: RingRef | None = None  # a slot of the token-out ring, with a vector or a score


class Stepped(Struct, frozen=True, tag="stepped"):
    """A worker sends this after each step, with its times and a `LaneStep` for each lane in it.

    A step that has paused has no lanes.
    """

    lanes: list[LaneStep]
    began_s: float  # on the monotonic clock, which all processes share
    ended_s: float


class TickEnded(Struct, frozen=True, tag="tick_ended"):
    """A worker sends this when it has finished a plan and waits for the next."""

    pages_used: int


class RingRefused(Struct, frozen=True, tag="ring_refused"):
    """A worker sends this, and then exits, if the daemon sent a bad reference to a ring's slot."""


class LogLine(Struct, frozen=True, tag="log"):
    """A worker sends this for each of its log records, for the daemon to write to its own log."""

    level: int
    text: str


WorkerOrder = Plan | AttachMasks | AllowDraw
WorkerEvent = Loaded | LoadFailed | Stepped | TickEnded | RingRefused | LogLine
