"""One table gives the type, bounds, default and help of each of the daemon's settings."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from laneway_abi import defaults
from laneway_abi.defaults import DEFAULT_MODEL
from laneway_abi.model_spec import KernelFamilyName, KVType, Switch
from laneway_abi.protocol import options as o
from laneway_abi.protocol.records import EngineSetting, WeightType


class SettingsError(Exception):
    """A setting, or a file that one names, is wrong. The message tells the operator why."""


def _about(description: str) -> Meta:
    """Return the annotation that carries a setting's help text."""
    return Meta(description=description)


Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Small = Annotated[int, Meta(ge=1, le=256)]
Seconds = Annotated[float, Meta(gt=0, le=86400)]
Pause = Annotated[float, Meta(ge=0, le=86400)]
Text = Annotated[str, Meta(min_length=1)]
Layers = Annotated[int, Meta(ge=-1, le=2**16)]

MAX_MODELS = 256  # in the settings, and again in the library


class ModelSettings(Struct, frozen=True, omit_defaults=True):
    """These are one model's own settings, from its `[models.NAME]` table or from the library.

    One that is None is left to the daemon's setting of that name, or else to the model's files.
    """

    source: Text | None = None
    aliases: Annotated[tuple[Text, ...], Meta(max_length=64)] | None = None
    unload_after: Pause | None = None
    priority: o.Priority | None = None  # of HTTP requests that have no other
    engine: EngineSetting | None = None
    weights: WeightType | None = None
    kv: KVType | None = None
    context: Positive | None = None
    kv_tokens: Positive | None = None
    gpu_layers: Layers | None = None
    draft_model: str | None = None  # "" for none
    template: Text | None = None  # Jinja; a config file may name a file that holds it
    system: str | None = None
    temperature: o.TemperatureValue | None = None
    top_k: o.Count | None = None
    top_p: o.Fraction | None = None
    min_p: o.Fraction | None = None
    typical_p: o.Fraction | None = None
    repetition_penalty: o.RepetitionFactor | None = None
    penalty_window: o.Count | None = None
    presence_penalty: o.Penalty | None = None
    frequency_penalty: o.Penalty | None = None
    seed: o.Count | None = None
    max_tokens: o.Count | None = None
    stop: Annotated[tuple[o.StopString, ...], Meta(max_length=o.MAX_STOP_STRINGS)] | None = None

    def given(self, *names: str) -> dict[str, Any]:
        """Return the settings that are not None: those of these names, or else all."""
        values = {name: getattr(self, name) for name in names or self.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class Settings(Struct, frozen=True):
    """This holds the daemon's whole configuration, and declares each field's bounds and help.

    `load_settings` reads each field from its `laneway serve` flag, `LANEWAY_` variable or TOML key.
    """

    model: Annotated[
        tuple[Text, ...],
        Meta(max_length=MAX_MODELS),
        _about(
            "a Hugging Face id, a checkpoint folder, a GGUF file, repo:quant or ollama:NAME[:TAG]; "
            "repeat it for several. Without it the library is served, and an empty one gets a "
            f"first model (default: {DEFAULT_MODEL})"
        ),
    ] = ()
    models: Annotated[
        dict[Text, ModelSettings],
        Meta(max_length=MAX_MODELS),
        _about("each model's own settings by its name, as [models.NAME] in the file, or as JSON"),
    ] = {}
    library: Annotated[
        bool | None,
        _about("serve what `laneway pull` has added; by default, unless --model is set"),
    ] = None
    default_model: Annotated[
        Text | None, _about("the model for requests that name none, or an unknown one")
    ] = None
    on_demand: Annotated[bool, _about("download and load nothing until a request comes")] = False
    unload_after: Annotated[
        Pause | None,
        _about(
            "idle seconds before a model is unloaded, or 0 for never; "
            "by default 300 with several models"
        ),
    ] = None
    memory: Annotated[
        Positive | None, _about("the MB that all models may use; by default what is available")
    ] = None
    socket: Annotated[Text | None, _about("the Unix socket's path")] = None
    socket_mode: Annotated[
        str, Meta(pattern=r"^0?[0-7]{3}$"), _about('who may connect, in octal, such as "660"')
    ] = "600"
    http: Annotated[str | None, _about("HOST:PORT to serve HTTP on; off by default")] = None
    api_key_file: Annotated[Text | None, _about("HTTP's keys, one on a line")] = None
    allow_keyless: Annotated[bool, _about("serve HTTP beyond loopback without keys")] = False
    allow_manage: Annotated[
        bool, _about("let HTTP pull, copy and delete models; with keys, only an admin's")
    ] = False
    allow_host: Annotated[list[Text], _about("a Host name that loopback HTTP also answers to")] = []
    allow_origin: Annotated[list[Text], _about("a web origin whose pages may use HTTP")] = []
    strict_requests: Annotated[
        bool, _about("refuse what HTTP would otherwise ignore, such as an unknown field")
    ] = False
    response_hours: Annotated[
        float, Meta(gt=0, le=1e6), _about("how long a response of /v1/responses is stored")
    ] = 72.0
    response_mb: Annotated[
        int, Meta(ge=0, le=2**20), _about("the MB of such responses kept for each key; 0 for none")
    ] = 256
    sse_keepalive: Annotated[
        Pause,
        _about("seconds between comments on a stream; 0 for none"),
    ] = 15.0
    state_dir: Annotated[Text | None, _about("where conversations and the library are stored")] = (
        None
    )
    cache_dir: Annotated[Text | None, _about("where packed weights and the disk cache are")] = None
    extra_hub_cache: Annotated[
        Text | None, _about("another Hugging Face cache to find models in, which is only read")
    ] = None
    engine: Annotated[
        EngineSetting,
        _about("auto, native or llama.cpp; auto takes llama.cpp only if a GGUF or a flag needs it"),
    ] = "auto"
    weights: Annotated[
        WeightType, _about("what safetensors are packed as: q8, q6, q5, q4 or bf16")
    ] = "q8"
    kv: Annotated[
        KVType,
        _about(
            "the KV cache: auto, q16, f16, f32 or q8; on llama.cpp also q5_1, q5_0, q4_1 or q4_0"
        ),
    ] = "auto"
    kernels: Annotated[
        KernelFamilyName | None,
        _about("force avx512, avx512bw, avxvnni, avx2, i8mm, neon or portable"),
    ] = None
    gpu_layers: Annotated[
        Layers, _about("the layers that llama.cpp puts on the GPU; -1 for all")
    ] = 0
    flash_attention: Annotated[Switch, _about("on llama.cpp: auto, on or off")] = "auto"
    micro_batch: Annotated[
        int, Meta(ge=1, le=8192), _about("the most tokens that llama.cpp computes at once")
    ] = 512
    lanes: Annotated[Small, _about("requests that one worker runs at a time")] = 32
    context: Annotated[Positive | None, _about("one lane's window; by default the model's")] = None
    kv_tokens: Annotated[
        Positive | None,
        _about(
            "the pool that a worker's lanes and prefix cache share; by default sized from memory"
        ),
    ] = None
    workers: Annotated[Small, _about("worker processes, which split the cores")] = 1
    threads: Annotated[
        Small | None, _about("a worker's threads; by default its share of the CPUs")
    ] = None
    decode_threads: Annotated[
        Small | None, _about("threads for a step that only decodes; by default one for each core")
    ] = None
    prefill_chunk: Annotated[
        int, Meta(ge=1, le=8192), _about("the most prompt tokens in a step")
    ] = 256
    speculate: Annotated[
        Literal["auto", "off"], _about("draft tokens from the prompt and reply: auto or off")
    ] = "auto"
    draft_model: Annotated[
        Text | None, _about("a small model of the same family, which drafts tokens too")
    ] = None
    max_queue: Annotated[
        int, Meta(ge=0), _about("requests of one priority that may wait for a lane")
    ] = 256
    share_prefixes: Annotated[
        Literal["user", "all", "off"], _about("who shares cached prefixes: user, all or off")
    ] = "user"
    keep_prefixes: Annotated[
        Pause, _about("seconds that an unused prefix stays in memory; 0 for as long as it fits")
    ] = 1800.0
    disk_cache: Annotated[
        float,
        Meta(ge=0, le=1e6),
        _about("the GB of computed prompts to keep in --cache-dir; off by default"),
    ] = 0.0
    hang_timeout: Annotated[
        Seconds,
        _about("seconds after which a silent worker is replaced"),
    ] = 30.0
    template_timeout: Annotated[
        Seconds, _about("seconds allowed to render and tokenize a prompt")
    ] = 10.0
    drain_timeout: Annotated[
        Pause,
        _about("seconds that running requests get after SIGTERM"),
    ] = 10.0
    allow_controllers: Annotated[bool, _about("let clients upload and run controllers")] = False
    controller_requests: Annotated[Small, _about("requests under controllers at a time")] = 16
    controller_size: Annotated[Small, _about("a controller's module, in MiB")] = 32
    controller_disk: Annotated[Positive, _about("the MiB of modules kept for each user")] = 256
    controller_compile_timeout: Annotated[Seconds, _about("seconds to compile a module")] = 10.0
    controller_init_ms: Annotated[Positive, _about("a controller's time to start")] = 1000
    controller_step_ms: Annotated[Positive, _about("the time after which its step is late")] = 25
    controller_late_steps: Annotated[
        int, Meta(ge=0, le=2**20), _about("how many more such times a step may take")
    ] = 10
    controller_steps: Annotated[Positive, _about("the steps of all its branches")] = 100_000
    controller_idle_steps: Annotated[
        Positive, _about("its steps in a row in which no branch does anything")
    ] = 1000
    controller_forks: Annotated[Small, _about("its branches at a time")] = 16
    controller_memory: Annotated[
        int, Meta(ge=1, le=4095), _about("the MiB of memory for each branch")
    ] = 64
    controller_stack: Annotated[int, Meta(ge=16, le=2048), _about("its call stack, in KiB")] = 512
    controller_table: Annotated[Positive, _about("the elements of each of its tables")] = 100_000
    controller_log: Annotated[Small, _about("the KiB that a branch may log in a step")] = 64
    controller_storage: Annotated[
        int, Meta(ge=1, le=16384), _about("its shared variables, in KiB")
    ] = 1024
    controller_timer_ms: Annotated[
        float, Meta(ge=0, le=1e6), _about("its clock's resolution; at 0 the clock stands still")
    ] = 0.0
    trace: Annotated[str | None, _about("a file to record steps in, for Perfetto")] = None
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], _about("debug, info, warning or error")
    ] = "info"

    @property
    def serves_library(self) -> bool:
        """Return whether the models in the library are served."""
        return not self.model if self.library is None else self.library

    @property
    def state_path(self) -> Path:
        """Return the folder for what users store: `--state-dir`, or the default."""
        return Path(self.state_dir) if self.state_dir else defaults.state_dir()

    @property
    def cache_path(self) -> Path:
        """Return the folder for what can be computed again: `--cache-dir`, or the default."""
        return Path(self.cache_dir) if self.cache_dir else defaults.cache_dir()

    @property
    def memory_bytes(self) -> int:
        """Return `--memory` in bytes, or `sys.maxsize` if it is not set."""
        return self.memory * 10**6 if self.memory else sys.maxsize
