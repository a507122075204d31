"""A daemon reports these records, and the client library hands them to its caller."""

from typing import Any, Literal

from msgspec import Struct, field

from laneway_abi.protocol.options import Priority

EngineName = Literal["native", "llama.cpp"]
EngineSetting = Literal["auto", "native", "llama.cpp"]
WeightType = Literal["q8", "q6", "q5", "q4", "bf16"]
ModelOrigin = Literal["settings", "library", "ollama"]
ModelKind = Literal["chat", "embedding", "rerank"]
ModelState = Literal["unloaded", "loading", "ready", "failed"]
FinishReason = Literal["eos", "length", "stop_token", "stop_string", "cancelled"]


class TokenLogprob(Struct, frozen=True):
    """This record gives one token's log-probability, and the likeliest tokens at its position.

    `top` maps their ids to their log-probabilities, the likeliest first. All are from the model's
    own distribution, before any sampler stage.
    """

    token: int
    logprob: float
    top: dict[int, float]


class ToolCallDelta(Struct, frozen=True, omit_defaults=True):
    """This is one streamed fragment of a tool call that the model is making.

    Fragments with the same `index` belong to one call. The first has its id and name, and the
    `arguments` of them all join into JSON.
    """

    index: int
    arguments: str
    id: str = ""
    name: str = ""


class StorageWrite(Struct, frozen=True):
    """This record says that a controller set one of its named variables, or appended bytes to it.

    The client applies these in order, to build `Result.storage`.
    """

    name: str
    value: bytes
    append: bool


class Usage(Struct, frozen=True):
    """This record gives a request's token counts, and its time in the queue, prefill and decode."""

    prompt_tokens: int = 0
    prompt_characters: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    decode_ms: float = 0.0
    disk_cached_tokens: int = 0  # those of `cached_tokens` that were read from disk


class WorkerUse(Struct, frozen=True):
    """This snapshot gives a worker process's CPU time so far, and its resident memory.

    The figures cover all its lanes, and start again when `pid` changes.
    """

    pid: int = 0
    cpu_ms: float = 0.0
    memory_bytes: int = 0


class Resources(Struct, frozen=True):
    """This record gives a worker's CPU time and memory, before and after it ran one request.

    The figures are the whole worker's, so they include any other requests that it was running.
    """

    before: WorkerUse = WorkerUse()
    after: WorkerUse = WorkerUse()


class LaneStatus(Struct, frozen=True):
    """This entry of `Status.lanes` gives a running request's priority, phase and token counts."""

    worker: int  # an index into the status's workers
    priority: Priority
    state: Literal["prefill", "decode", "paused"]
    prompt_tokens: int
    computed_tokens: int
    generated_tokens: int


class WorkerStatus(Struct, frozen=True):
    """This entry of `Status.workers` describes one worker's process, threads and KV pool."""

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
    """This entry of `Status.models` says whether one model is loaded, and how it is run.

    The fields from `weights` to `memory_bytes` are known only while it is loaded. A GGUF's engine
    may be chosen as it first loads. Until then, `engine` is "native" and `engine_reason` is empty.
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
    engine_reason: str = ""  # why it has that engine
    format: str = ""  # "gguf" or "safetensors"
    kind: ModelKind | None = None  # None until its files have been read
    device: str = ""  # the GPUs that it is loaded on; empty for the CPU


class ModelSummary(Struct, frozen=True):
    """This describes a model, whether or not it is loaded, as a line of `laneway list` does.

    If its files are not here yet or cannot be read, `problem` says so, and `kind` is None.
    """

    name: str
    kind: ModelKind | None
    size_bytes: int = 0  # of the weights as they run: a GGUF's size, or else the packed size
    loaded: bool = False
    source: str = ""
    origin: ModelOrigin = "settings"  # "ollama" is an offer, which is served once it is pulled
    aliases: list[str] = []
    default: bool = False  # it is `--default-model`
    format: str = ""  # "gguf" or "safetensors"
    quantisation: str = ""
    engine: EngineName | None = None
    family: str = ""  # its architecture, as its files name that
    parameters: int = 0
    context: int = 0  # until it is loaded, what it gets if memory allows
    capabilities: list[str] = []  # in Ollama's words, such as "tools" and "thinking"
    digest: str = ""  # changes with its files or its settings
    disk_bytes: int = 0  # of its source and its packed weights, which other names may share
    memory_bytes: int = 0  # while it is loaded, with the part of its KV pool that is in use
    # These three are times in ISO 8601.
    modified_at: str | None = None  # of its files
    used_at: str | None = None
    expires_at: str | None = None  # when it will be unloaded for being idle, if ever
    problem: str = ""


class ModelDetails(ModelSummary, frozen=True):
    """This adds to a model's summary what `laneway show` prints."""

    system: str = ""
    template: str = ""
    options: dict[str, Any] = {}  # the defaults that its settings or its Ollama store give
    files: list[str] = []  # its source's weights, and then any packed weights


class FreedFile(Struct, frozen=True):
    """This names a download or a file of packed weights that was deleted, or would be."""

    path: str
    size_bytes: int


class Hit(Struct, frozen=True):
    """This gives one document's place in the list that was reranked, and its score.

    The score is the model's logit, and is higher for a document that suits the query better.
    """

    index: int
    score: float


class Totals(Struct):
    """These counters in `Status` add up requests, tokens and preemptions since the daemon began."""

    requests: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    cache_hits: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    disk_cached_tokens: int = 0  # read from the disk cache, for new and resumed requests
    disk_cache_hits: int = 0


class Status(Struct, frozen=True):
    """This snapshot of a daemon gives its readiness, queue, models, workers, lanes and totals.

    `Client.status` returns it. `model`, `weights`, `context` and `fingerprint` are those of the
    first of `models`.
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
    state_dir: str = ""
    cache_dir: str = ""
    hub_cache: str = ""
    disk_cache_bytes: int = 0
    disk_cache_limit_bytes: int = 0  # 0 if it is off
