"""Many of Ollama's GGUFs are not quite in llama.cpp's format, and Ollama mends them as it loads.

llama.cpp as it is published fails on such a file, or runs it with wrong tokens or positions.
"""

from laneway_engine.checkpoint.gguf.container import GgufFile

_OWN_ARCHITECTURES = (
    "deepseekocr",
    "glm4moelite",
    "glmocr",
    "gptoss",
    "nemotron_h_omni",
    "olmo3",
    "qwen25vl",
)
_ENCODER_PREFIXES = ("v.", "a.", "mm.", "model.vision_tower.")
_OWN_TENSOR_PARTS = {"mtp", "attn_g", "ffn_latent_in"}  # between the dots of a tensor's name
_QWEN35_KEYS = ("image_token_id", "ssm.v_head_reordered", "rope.mrope_interleaved")
# These follow an architecture's name in keys that only Ollama's converter writes.
_OWN_KEYS = {
    "gemma3": ("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"),
    "laguna": ("rope.swa.dimension_count", "rope.swa.freq_base"),
    "mistral3": ("rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"),
    "qwen35": _QWEN35_KEYS,
    "qwen35moe": _QWEN35_KEYS,
}
_NEEDED_KEYS = {
    "gemma3": "attention.layer_norm_rms_epsilon",
    "qwen3vl": "rope.dimension_sections",
    "qwen3vlmoe": "rope.dimension_sections",
}
_LLAMA3_END_OF_TURN = 128009


def architecture_of(gguf: GgufFile) -> str:
    """Return the name of a GGUF's architecture."""
    return str(gguf.metadata.get("general.architecture"))


def is_llama3(gguf: GgufFile) -> bool:
    """Return whether a GGUF has Llama 3's architecture, and its token for the end of a turn."""
    ending = _tokens_of(gguf)[_LLAMA3_END_OF_TURN : _LLAMA3_END_OF_TURN + 1]
    return architecture_of(gguf) == "llama" and ending == ["<|eot_id|>"]


def find_incompatibility(gguf: GgufFile) -> str | None:
    """Return why llama.cpp cannot run a GGUF rightly, or None if no reason is known."""
    return _fault_in_settings(gguf) or _fault_in_tensors(gguf) or _fault_in_tokenizer(gguf)


def _fault_in_settings(gguf: GgufFile) -> str | None:
    """Return what llama.cpp would miss in a GGUF's architecture or its keys, or None."""
    architecture = architecture_of(gguf)
    if architecture in _OWN_ARCHITECTURES:
        return f"its architecture has a name that only Ollama knows, {architecture}"
    for key in _OWN_KEYS.get(architecture, ()):
        if f"{architecture}.{key}" in gguf.metadata:
            return f"it has settings that only Ollama reads, such as {architecture}.{key}"
    if (
        needed := _NEEDED_KEYS.get(architecture)
    ) and f"{architecture}.{needed}" not in gguf.metadata:
        return f"it lacks the setting {architecture}.{needed}"
    return None


def _fault_in_tensors(gguf: GgufFile) -> str | None:
    """Return which of a GGUF's tensors llama.cpp would not know, or None."""
    renamed = "output_norm.weight" if architecture_of(gguf) == "lfm2" else None
    for name in gguf.tensors:
        if name.startswith(_ENCODER_PREFIXES):
            return "it holds an image or audio encoder in the same file as the text model"
        if name == renamed or name.endswith(".ssm_dt") or _OWN_TENSOR_PARTS & {*name.split(".")}:
            return f"it has tensors under names that only Ollama knows, such as {name[:80]!r}"
    return None


def _fault_in_tokenizer(gguf: GgufFile) -> str | None:
    """Return why llama.cpp would fail on a GGUF's vocabulary or give wrong tokens, or None."""
    architecture, model = architecture_of(gguf), gguf.metadata.get("tokenizer.ggml.model")
    pre_tokenizer = gguf.metadata.get("tokenizer.ggml.pre")
    if model == "gpt2" and (not pre_tokenizer or (pre_tokenizer == "default" and is_llama3(gguf))):
        return "it names no pre-tokenizer, so text would be split into the wrong tokens"
    if model == "llama" and architecture == "gemma4":
        return "its tokenizer is labelled as SentencePiece, which would give the wrong tokens"
    says_prefix = "tokenizer.ggml.add_space_prefix" in gguf.metadata
    if model == "llama" and architecture.startswith("gemma") and not says_prefix:
        return "it lacks the setting add_space_prefix, so each text would gain a leading space"
    for name in ("token_embd.weight", "per_layer_token_embd.weight"):
        tensor = gguf.tensors.get(name)
        if architecture.startswith("gemma3") and tensor and tensor.shape[0] < len(_tokens_of(gguf)):
            return f"its tokenizer has more tokens than {name} has rows"
    return None


def _tokens_of(gguf: GgufFile) -> list[object]:
    """Return a GGUF's tokens, or an empty list if it has none."""
    tokens = gguf.metadata.get("tokenizer.ggml.tokens")
    return tokens if isinstance(tokens, list) else []
