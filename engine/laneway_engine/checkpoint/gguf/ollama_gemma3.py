"""Ollama's published Gemma 3 files differ from llama.cpp's format, and are mended in memory."""

from dataclasses import replace

from laneway_engine.checkpoint.gguf.config import EMBEDDING
from laneway_engine.checkpoint.gguf.container import GgufFile

_VISION_PREFIXES = ("v.", "mm.")
_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
_GLOBAL_BASE, _LOCAL_BASE = "gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base"
_OLLAMA_ONLY_KEYS = (
    _GLOBAL_BASE,
    _LOCAL_BASE,
    "gemma3.mm.tokens_per_image",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
# The 4B, 12B and 27B scale their global rope linearly by 8, which their files leave unsaid.
_SCALED_DEPTHS, _SCALED_CONTEXT = (34, 48, 62), 131072
_PER_TOKEN_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")


def mend_ollama_gemma3(gguf: GgufFile) -> GgufFile:
    """Return a Gemma 3 GGUF as llama.cpp's converter would have written it.

    A file that does not show the marks of Ollama's converter is returned as it is.
    """
    metadata = dict(gguf.metadata)
    text = {n: tensor for n, tensor in gguf.tensors.items() if not n.startswith(_VISION_PREFIXES)}
    has_marks = any(key in metadata for key in _OLLAMA_ONLY_KEYS) or _EPSILON not in metadata
    if not has_marks and len(text) == len(gguf.tensors):
        return gguf

    if _GLOBAL_BASE in metadata and metadata.get("gemma3.final_logit_softcapping") == 30:
        # The converter that wrote this key also gave Gemma 2's cap to models that have none.
        del metadata["gemma3.final_logit_softcapping"]
    metadata.setdefault("gemma3.rope.freq_base", metadata.pop(_GLOBAL_BASE, 1e6))
    metadata.setdefault("gemma3.rope.freq_base_swa", metadata.pop(_LOCAL_BASE, 1e4))
    metadata.setdefault(_EPSILON, 1e-6)
    layers, context = metadata.get("gemma3.block_count"), metadata.get("gemma3.context_length")
    if layers in _SCALED_DEPTHS or context == _SCALED_CONTEXT:
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)

    # The tokenizer may list an image token that has no row in the embedding table.
    if (table := text.get(EMBEDDING)) and table.shape:
        for key in _PER_TOKEN_KEYS:
            if isinstance(values := metadata.get(key), list):
                metadata[key] = values[: table.shape[0]]
    return replace(gguf, metadata=metadata, tensors=text)
