"""The messages between a daemon and a worker. They hold references, never tokens."""

from typing import Literal

from msgspec import Struct

from laneway_abi.model_spec import ModelSpec
from laneway_abi.protocol.options import Stage
from laneway_abi.shared_memory.references import RingRef, RingShape, TokenRef

LaneEnd = Literal["eos", "length", "stop_token", "failed"]

# Beyond one for each lane, a step has at most this many rows of logits or appended tokens.
EXTRA_ROWS = 64


def step_slots(lanes: int) -> int:
    """The most token-out slots that a step fills: one for each token, and one for its scores."""
    return 2 * (lanes + EXTRA_ROWS)


class Load(Struct, frozen=True, tag="load"):
    """Comes with descriptors: the token-in ring, the token-out ring, the signals, the weights."""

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
        """The most tokens in a step."""
        return self.prefill_chunk + self.lanes + EXTRA_ROWS


class EngineInfo(Struct, frozen=True):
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
    forks_share: bool = True  # or a fork takes pages of its own
    reproducible: bool = True  # logits are equal bit for bit, whatever else is in a step


class Fork(Struct, frozen=True, tag="fork"):
    """An engine whose forks share copies only a last partial page."""

    source: int
    target: int
    length: int


class Cut(Struct, frozen=True, tag="cut"):
    sequence: int
    length: int


class Drop(Struct, frozen=True, tag="drop"):
    sequence: int


class LaneSettings(Struct, frozen=True):
    """With the tokens so far, these decide every later token."""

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
    """Seats a lane on the sequence of the same number. A logits ring comes with its descriptor."""

    lane: int
    tokens: list[TokenRef]
    settings: LaneSettings
    score_from: int | None  # report log-probabilities for the prompt's tokens from this index
    logits: RingShape | None


class Close(Struct, frozen=True, tag="close"):
    """Ends a lane. Its sequence stays until it is dropped."""

    lane: int


class Run(Struct, frozen=True, array_like=True):
    lane: int
    until: int  # the sequence may grow to this length
    urgent: bool
    held_rows: int = 0  # logits that the client has yet to release


class Spellings(Struct, frozen=True):
    """What a grammar needs to know of the vocabulary."""

    token_bytes: list[bytes]  # empty for a control token
    whole_tokens: list[int]  # those that a tokenizer matches whole, such as <tool_call>
    eos_tokens: list[int]


class Plan(Struct, frozen=True, tag="plan"):
    """One tick. It also releases every token-out slot, as its TickEnded does the token-in slots."""

    yield_requested: int
    edits: list[Fork | Cut | Drop | Open | Close]
    runs: list[Run]  # most deserving first
    one_step: bool
    spellings: Spellings | None = None  # with a worker's first grammar


class AttachMasks(Struct, frozen=True, tag="attach_masks"):
    """Gives a newly opened lane the ring of its external masks, whose descriptor comes with it."""

    lane: int
    shape: RingShape


class AllowDraw(Struct, frozen=True, tag="steer"):
    """Allows a lane's next draw. It may come in the middle of a tick."""

    lane: int
    draw: int  # its number
    mask: RingRef


class Loaded(Struct, frozen=True, tag="loaded"):
    info: EngineInfo
    confined: bool


class LoadFailed(Struct, frozen=True, tag="load_failed"):
    reason: str


class LaneStep(Struct, array_like=True):
    """A scores slot holds float32 log-probabilities (the token's, then the top ones), then ids."""

    lane: int
    computed: int
    tokens: list[TokenRef] = []
    scores: list[TokenRef] = []
    prompt_scores: list[TokenRef] = []
    logits: list[RingRef] = []
    end: LaneEnd | None = None
    failure: str = ""


class Stepped(Struct, frozen=True, tag="stepped"):
    lanes: list[LaneStep]
    began_s: float  # on the monotonic clock, which all processes share
    ended_s: float


class TickEnded(Struct, frozen=True, tag="tick_ended"):
    pages_used: int


class RingRefused(Struct, frozen=True, tag="ring_refused"):
    """A reference from the daemon did not pass. The worker then exits."""


class LogLine(Struct, frozen=True, tag="log"):
    level: int
    text: str


WorkerOrder = Plan | AttachMasks | AllowDraw
WorkerEvent = Loaded | LoadFailed | Stepped | TickEnded | RingRefused | LogLine
