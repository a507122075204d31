"""These messages pass between a daemon and a worker. They hold references, never tokens."""

from typing import Literal

from msgspec import Struct

from laneway_abi.model_spec import ModelSpec
from laneway_abi.protocol.options import Stage
from laneway_abi.shared_memory.references import RingRef, RingShape, TokenRef

LaneEnd = Literal["eos", "length", "stop_token", "failed"]

# Beyond one for each lane, a step has at most this many rows of logits or appended tokens.
EXTRA_ROWS = 64


def step_slots(lanes: int) -> int:
    """Return the most token-out slots that one step can fill, with tokens and their scores."""
    return 2 * (lanes + EXTRA_ROWS)


class Load(Struct, frozen=True, tag="load"):
    """A Load message is the first that a worker gets, and says which model to run and how.

    It comes with four descriptors: the token-in ring, the token-out ring, the signals and the
    weights.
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

    @property
    def max_rows(self) -> int:
        """Return the most tokens that one step may hold."""
        return self.prefill_chunk + self.lanes + EXTRA_ROWS


class EngineInfo(Struct, frozen=True):
    """Engine info is what a worker reports about the model that it has loaded."""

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


class Fork(Struct, frozen=True, tag="fork"):
    """A fork starts the sequence `target` from the first `length` tokens of `source`.

    An engine whose forks share pages copies only a last, partial page.
    """

    source: int
    target: int
    length: int


class Cut(Struct, frozen=True, tag="cut"):
    """A cut shortens a sequence to `length` tokens."""

    sequence: int
    length: int


class Drop(Struct, frozen=True, tag="drop"):
    """A drop ends a sequence and frees its pages."""

    sequence: int


class LaneSettings(Struct, frozen=True):
    """A lane's settings, with its tokens so far, decide every later token."""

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


class Open(Struct, frozen=True, tag="open"):
    """An Open edit starts a lane on the sequence of the same number.

    If the lane has a logits ring, the ring's descriptor comes with the plan.
    """

    lane: int
    tokens: list[TokenRef]
    settings: LaneSettings
    score_from: int | None  # report log-probabilities for the prompt's tokens from this index
    logits: RingShape | None


class Close(Struct, frozen=True, tag="close"):
    """A Close edit ends a lane. The lane's sequence stays until it is dropped."""

    lane: int


class Run(Struct, frozen=True, array_like=True):
    """A run lets one lane compute during a tick, up to a given length."""

    lane: int
    until: int  # the sequence may grow to this length
    urgent: bool
    held_rows: int = 0  # logits that the client has yet to release


class Spellings(Struct, frozen=True):
    """The spellings are what a grammar needs to know about the vocabulary."""

    token_bytes: list[bytes]  # empty for a control token
    whole_tokens: list[int]  # those that a tokenizer matches whole, such as <tool_call>
    eos_tokens: list[int]


class Plan(Struct, frozen=True, tag="plan"):
    """A plan tells a worker what to do in one tick.

    It also releases every token-out slot, as its TickEnded releases the token-in slots.
    """

    yield_requested: int
    edits: list[Fork | Cut | Drop | Open | Close]
    runs: list[Run]  # most deserving first
    one_step: bool
    spellings: Spellings | None = None  # with a worker's first grammar


class AttachMasks(Struct, frozen=True, tag="attach_masks"):
    """This message gives a newly opened lane the ring of its external masks.

    The ring's descriptor comes with it.
    """

    lane: int
    shape: RingShape


class AllowDraw(Struct, frozen=True, tag="steer"):
    """This message gives a lane the mask for its next draw. It may come during a tick."""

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
    """A lane step reports what one step computed and generated in one lane.

    A slot of scores holds float32 log-probabilities, the token's own and then the top ones,
    followed by the ids of the top ones.
    """

    lane: int
    computed: int
    tokens: list[TokenRef] = []
    scores: list[TokenRef] = []
    prompt_scores: list[TokenRef] = []
    logits: list[RingRef] = []
    end: LaneEnd | None = None
    failure: str = ""


class Stepped(Struct, frozen=True, tag="stepped"):
    """A worker sends this after each step, with a report for every lane in it."""

    lanes: list[LaneStep]
    began_s: float  # on the monotonic clock, which all processes share
    ended_s: float


class TickEnded(Struct, frozen=True, tag="tick_ended"):
    """A worker sends this when it has finished a plan and waits for the next."""

    pages_used: int


class RingRefused(Struct, frozen=True, tag="ring_refused"):
    """A worker sends this, and then exits, if a reference from the daemon was not valid."""


class LogLine(Struct, frozen=True, tag="log"):
    """A log line is one of a worker's log records, for the daemon to write out."""

    level: int
    text: str


WorkerOrder = Plan | AttachMasks | AllowDraw
WorkerEvent = Loaded | LoadFailed | Stepped | TickEnded | RingRefused | LogLine
