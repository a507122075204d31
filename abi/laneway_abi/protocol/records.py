"""A daemon reports these records, and the client library hands them to its caller."""

from typing import Literal

from msgspec import Struct, field

from laneway_abi.protocol.options import Priority

EngineName = Literal["native", "llama.cpp"]
ModelState = Literal["unloaded", "loading", "ready", "failed"]
FinishReason = Literal["eos", "length", "stop_token", "stop_string", "cancelled"]


class TokenLogprob(Struct, frozen=True):
    """A token's log-probability comes with those of the likeliest tokens in its place.

    They are from the model's own distribution, before any sampler stage. `top` has the likeliest
    first.
    """

    token: int
    logprob: float
    top: dict[int, float]


class ToolCallDelta(Struct, frozen=True, omit_defaults=True):
    """A tool call delta is a piece of a call.

    A call's first piece has its id and name, and the `arguments` of all its pieces join into JSON.
    """

    index: int
    arguments: str
    id: str = ""
    name: str = ""


class StorageWrite(Struct, frozen=True):
    """A storage write says that a controller set a variable, or appended to it."""

    name: str
    value: bytes
    append: bool


class Usage(Struct, frozen=True):
    """The usage counts a request's tokens, and the time that each of its phases took."""

    prompt_tokens: int = 0
    prompt_characters: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    decode_ms: float = 0.0


class WorkerUse(Struct, frozen=True):
    """A worker's use is its CPU time so far, and its memory.

    The figures cover all its lanes, and start again when `pid` changes.
    """

    pid: int = 0
    cpu_ms: float = 0.0
    memory_bytes: int = 0


class Resources(Struct, frozen=True):
    """The resources are a worker's use before and after it ran a request."""

    before: WorkerUse = WorkerUse()
    after: WorkerUse = WorkerUse()


class LaneStatus(Struct, frozen=True):
    """A lane's status says how far the request in it has come."""

    worker: int  # an index into the status's workers
    priority: Priority
    state: Literal["prefill", "decode", "paused"]
    prompt_tokens: int
    computed_tokens: int
    generated_tokens: int


class WorkerStatus(Struct, frozen=True):
    """A worker's status describes its process, its threads and its KV pool."""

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
    """A model's status says whether it is loaded, and how it is run.

    The fields from `weights` on are known only while it is loaded.
    """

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
    """The totals count what the daemon has done since it started."""

    requests: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    cache_hits: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Status(Struct, frozen=True):
    """The status describes a daemon, with its models, workers and lanes.

    `model`, `weights`, `context` and `fingerprint` are those of the first of `models`.
    """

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
