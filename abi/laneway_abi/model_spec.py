"""One record describes a model, from the daemon's settings to the packer and the worker."""

import os
from pathlib import Path
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import asdict, replace

from laneway_abi.protocol.options import Count, Fraction, RepetitionFactor, TemperatureValue
from laneway_abi.protocol.records import EngineName

WeightType = Literal["q8", "q6", "q5", "q4", "bf16"]
KVType = Literal["f16", "f32", "q8", "q5_1", "q5_0", "q4_1", "q4_0"]  # the last four for GGUF alone
KernelFamilyName = Literal["avx512", "avx512bw", "avx2", "neon", "portable"]
Switch = Literal["auto", "on", "off"]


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
    source: str  # a Hugging Face id, a checkpoint folder, a GGUF file or repo:quant
    engine: EngineName | Literal["auto"] = "auto"
    weights: WeightType = "q8"
    kv: KVType = "f16"
    context: int | None = None  # None for the model's own
    kv_tokens: int | None = None  # in each worker's pool; None for what memory allows
    sampling: SamplingDefaults = SamplingDefaults()  # these beat the checkpoint's own
    kernels: KernelFamilyName | None = None  # None for the fastest
    # These are for llama.cpp alone.
    gpu_layers: int = 0
    flash_attention: Switch = "auto"
    micro_batch: int = 512

    @property
    def chosen_engine(self) -> EngineName:
        """Return the engine that runs the model, where `auto` picks llama.cpp only for a GGUF."""
        if self.engine != "auto":
            return self.engine
        return "llama.cpp" if _is_gguf(self.source) else "native"

    @property
    def uses_gpu(self) -> bool:
        """Return whether some of the model's layers are to be on a GPU."""
        return bool(self.gpu_layers) and self.chosen_engine == "llama.cpp"


def local_path(source: str) -> Path:
    """Return a model's source as a path, with a leading `~` expanded."""
    return Path(os.path.expanduser(source))  # noqa: PTH111  (Path raises for an unknown user)


def _is_gguf(source: str) -> bool:
    """Return whether a source is a GGUF: a file of any name, or a hub id of the form repo:quant."""
    path = local_path(source)
    return not path.is_dir() and (path.exists() or path.suffix.lower() == ".gguf" or ":" in source)
