"""An Ollama model that cannot be served is refused with the name of a GGUF to use in its place."""

import math

from laneway_engine.checkpoint.gguf.container import GgufFile
from laneway_engine.checkpoint.ollama.compatibility import architecture_of, is_llama3
from laneway_engine.checkpoint.ollama.names import ModelName

# Each architecture's name on the hub, and what goes in its gap for so many billion weights.
_FAMILIES: dict[str, tuple[str, dict[float, str]]] = {
    "gemma3": ("ggml-org/gemma-3-{}-it-GGUF:Q4_K_M", {1: "1b", 4: "4b", 12: "12b", 27: "27b"}),
    "gemma3n": ("unsloth/gemma-3n-{}-it-GGUF:Q4_K_M", {4.5: "E2B", 6.9: "E4B"}),
    "gemma4": (
        "unsloth/gemma-4-{}-it-GGUF:Q4_K_M",
        {5: "E2B", 8: "E4B", 12: "12b", 26: "26B-A4B", 31: "31B"},
    ),
    "glm4moelite": ("unsloth/GLM-4.7-{}-GGUF:Q4_K_M", {30: "Flash"}),
    "gptoss": ("ggml-org/gpt-oss-{}-GGUF:MXFP4", {21: "20b", 117: "120b"}),
    "lfm2": ("LiquidAI/LFM2.5-{}-Thinking-GGUF:Q4_K_M", {1.2: "1.2B"}),
    "llama3": ("bartowski/Meta-Llama-3-{}-Instruct-GGUF:Q4_K_M", {8: "8B"}),
    "llama4": ("ggml-org/Llama-4-{}-Instruct-GGUF:Q4_K_M", {109: "Scout-17B-16E"}),
    "mistral3": ("ggml-org/Mistral-Small-3.1-{}-Instruct-2503-GGUF:Q4_K_M", {24: "24B"}),
    "qwen25vl": (
        "ggml-org/Qwen2.5-VL-{}-Instruct-GGUF:Q4_K_M",
        {3.8: "3B", 8.3: "7B", 33: "32B", 73: "72B"},
    ),
    "qwen35": (
        "unsloth/Qwen3.5-{}-GGUF:Q4_K_M",
        {0.9: "0.8B", 2.3: "2B", 4.7: "4B", 9.7: "9B", 28: "27B"},
    ),
    "qwen35moe": ("unsloth/Qwen3.5-{}-GGUF:Q4_K_M", {36: "35B-A3B", 125: "122B-A10B"}),
    "qwen3vl": ("unsloth/Qwen3-VL-{}-Instruct-GGUF:Q4_K_M", {2.1: "2B", 4.4: "4B", 8.8: "8B"}),
}
_SIZE_TOLERANCE = 0.25  # a file may hold an image encoder, or a copy of its embeddings


def suggest_hub_name(name: ModelName, gguf: GgufFile | None = None) -> str:
    """Return advice that names a GGUF of the same architecture and size, or a search for one."""
    advice = "Serve a GGUF from the Hugging Face hub instead"
    if gguf:
        pattern, sizes = _FAMILIES.get(
            "llama3" if is_llama3(gguf) else architecture_of(gguf), ("", {})
        )
        billions = sum(math.prod(tensor.shape) for tensor in gguf.tensors.values()) / 1e9
        nearest = min(sizes, key=lambda size: abs(size - billions), default=0)
        if nearest and math.isclose(nearest, billions, rel_tol=_SIZE_TOLERANCE):
            return f"{advice}, such as --model {pattern.format(sizes[nearest])}"
    search = f"https://huggingface.co/models?library=gguf&search={name.model}"
    return f"{advice}, with --model REPO:QUANT; {search} lists them"
