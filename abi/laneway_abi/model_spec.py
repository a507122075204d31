"""One record describes a model, from the daemon's settings to the packer and the worker."""

import platform
from typing import Literal, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import asdict, replace

from laneway_abi.protocol.options import Count, Fraction, RepetitionFactor, TemperatureValue
from laneway_abi.protocol.records import EngineName, EngineSetting, WeightType
from laneway_abi.sources import hub_name, local_path

KVType = Literal["auto", "q16", "f16", "f32", "q8", "q5_1", "q5_0", "q4_1", "q4_0"]
KernelFamilyName = Literal["avx512", "avx512bw", "avxvnni", "avx2", "i8mm", "neon", "portable"]
Switch = Literal["auto", "on", "off"]

_LLAMA_CPP_KV_TYPES = ("q5_1", "q5_0", "q4_1", "q4_0")


class EngineChoice(NamedTuple):
    """This names the engine that runs a model, and says why, in words that can follow "because"."""

    engine: EngineName
    reason: str


class SamplingDefaults(Struct, frozen=True):
    """These are a model's sampling settings for requests that give no value of their own.

    They come from the daemon's settings or from the checkpoint. A field that is None is unset.
    """

    do_sample: bool | None = None
    temperature: TemperatureValue | None = None
    top_k: Count | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: RepetitionFactor | None = None
    typical_p: Fraction | None = None
    penalty_window: Count | None = None

    def over(self, others: Self) -> Self:
        """Return these defaults, with each one that is unset taken from `others`.

        If these set a temperature, `do_sample` is not taken from `others`.
        """
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.temperature is not None:  # or a checkpoint's greedy default would overrule it
            given.setdefault("do_sample", None)
        return replace(others, **given)


class ModelSpec(Struct, frozen=True):
    """This record says where one model comes from, and how the operator wants it to be run.

    The daemon makes one for each model in its settings, and sends it to the packer and the workers.
    """

    name: str  # by which requests ask for it
    source: str  # a Hugging Face id, a checkpoint folder, a GGUF file, repo:quant or ollama:NAME
    engine: EngineSetting = "auto"  # a worker never gets "auto"
    weights: WeightType = "q8"  # for safetensors; a GGUF keeps its own types
    kv: KVType = "f16"  # a worker never gets "auto"
    context: int | None = None  # None for the model's own
    kv_tokens: int | None = None  # in each worker's pool; None for what memory allows
    sampling: SamplingDefaults = SamplingDefaults()  # these beat the checkpoint's own
    kernels: KernelFamilyName | None = None  # None for the fastest
    draft_source: str | None = None  # of a small model that guesses this one's tokens
    # These are for llama.cpp alone.
    gpu_layers: int = 0
    flash_attention: Switch = "auto"
    micro_batch: int = 512

    @property
    def draft(self) -> "ModelSpec | None":
        """Return the spec of the draft model, if there is one."""
        source = self.draft_source
        return ModelSpec(source, source, "native", kernels=self.kernels) if source else None

    @property
    def with_draft(self) -> list["ModelSpec"]:
        """Return the specs of the models whose files this one needs: itself, and any draft."""
        return [self, draft] if (draft := self.draft) else [self]

    def on_engine(self, engine: EngineName) -> "ModelSpec":
        """Return this spec with its engine settled, and the KV type that is fastest there.

        Only x86 multiplies 16-bit integers faster than floats, and llama.cpp has no q16.
        """
        kv = self.kv
        if kv == "auto":
            kv = "q16" if platform.machine() == "x86_64" else "f16"
        return replace(
            self, engine=engine, kv="f16" if (engine, kv) == ("llama.cpp", "q16") else kv
        )

    @property
    def is_gguf(self) -> bool:
        """Return whether the source is a GGUF: a file of any name, repo:quant or ollama:NAME.

        A repository that is named without a quant may yet prove to hold only GGUF files.
        """
        if on_hub := hub_name(self.source):
            return bool(on_hub.quant)
        path = local_path(self.source)
        named_so = path.suffix.lower() == ".gguf" or ":" in self.source
        return not path.is_dir() and (path.exists() or named_so)

    @property
    def llama_cpp_flag(self) -> str | None:
        """Return a setting that only llama.cpp can honour, written as its flag, or None.

        `--flash-attention` and `--micro-batch` only tune llama.cpp, so they do not call for it.
        """
        if self.gpu_layers:
            return f"--gpu-layers {self.gpu_layers}"
        return f"--kv {self.kv}" if self.kv in _LLAMA_CPP_KV_TYPES else None

    @property
    def settled_choice(self) -> EngineChoice | None:
        """Return the engine if it is known without reading the model's files, or else None.

        The packer makes the choice in that other case. It also refuses settings that conflict.
        """
        if self.engine != "auto":
            return EngineChoice(self.engine, f"--engine {self.engine} was given")
        if not self.is_gguf:
            return EngineChoice("native", "it is a safetensors checkpoint")
        if flag := self.llama_cpp_flag:
            return EngineChoice("llama.cpp", f"the native engine lacks {flag}")
        return None

    @property
    def needs_llama_cpp(self) -> bool:
        """Return whether the settings call for llama.cpp, whatever the model's files hold."""
        return (choice := self.settled_choice) is not None and choice.engine == "llama.cpp"

    @property
    def uses_gpu(self) -> bool:
        """Return whether some of the model's layers are to be on a GPU."""
        return bool(self.gpu_layers) and self.needs_llama_cpp
