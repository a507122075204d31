"""The records that a daemon reports and the client library hands to its caller."""

from typing import Literal

from msgspec import Struct, field

from laneway_abi.protocol.options import Priority

EngineName = Literal["native", "llama.cpp"]
ModelState = Literal["unloaded", "loading", "ready", "failed"]
FinishReason = Literal["eos", "length", "stop_token", "stop_string", "cancelled"]


class TokenLogprob(Struct, frozen=True):
    """From the model's own distribution, before any sampler stage. `top` is likeliest first."""

    token: int
    logprob: float
    top: dict[int, float]


class ToolCallDelta(Struct, frozen=True, omit_defaults=True):
    """A piece of a call. Its first has the id and the name, and `arguments` join into JSON."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


class StorageWrite(Struct, frozen=True):
    """A controller set a variable, or appended to it."""

    name: str
    value: bytes
    append: bool


class Usage(Struct, frozen=True):
    prompt_tokens: int = 0
    prompt_characters: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    decode_ms: float = 0.0


class WorkerUse(Struct, frozen=True):
    """A worker's totals. They cover all its lanes, and start again when `pid` changes."""

    pid: int = 0
    cpu_ms: float = 0.0
    memory_bytes: int = 0


class Resources(Struct, frozen=True):
    before: WorkerUse = WorkerUse()
    after: WorkerUse = WorkerUse()


class LaneStatus(Struct, frozen=True):
    worker: int  # an index into the status's workers
    priority: Priority
    state: Literal["prefill", "decode", "paused"]
    prompt_tokens: int
    computed_tokens: int
    generated_tokens: int


class WorkerStatus(Struct, frozen=True):
    pid: int | None
    ready: bool
    confined: bool
    restarts: int
    kernels: str | None
    threads: int
    decode_threads: int
    kv_tokens: int
    kv_tokens_used: int
    cpu_ms: float
    memory_bytes: int
    model: str = ""


class ModelStatus(Struct, frozen=True):
    """The fields from `weights` on are known while it is loaded."""

    name: str
    state: ModelState
    detail: str  # why it failed, or why no worker is running
    engine: EngineName
    weights: str = ""
    kv: str = ""
    context: int = 0
    fingerprint: str = ""
    reproducible: bool = False  # logits are equal bit for bit, whatever else is running
    memory_bytes: int = 0  # with a full KV pool


class Totals(Struct):
    """Counts since the daemon started."""

    requests: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    cache_hits: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Status(Struct, frozen=True):
    """`model`, `weights`, `context` and `fingerprint` are those of the first of `models`."""

    ready: bool
    detail: str  # why it is not ready
    version: str
    pid: int
    model: str
    weights: str
    context: int = 0
    fingerprint: str = ""
    confined: bool = False  # the text process and every worker
    queued: int = 0
    lanes: list[LaneStatus] = []
    workers: list[WorkerStatus] = []
    totals: Totals = field(default_factory=Totals)
    models: list[ModelStatus] = []
