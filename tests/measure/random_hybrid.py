"""Writes random weights at Qwen3.5-0.8B's shapes: python -m tests.measure.random_hybrid FOLDER

The folder gets a safetensors checkpoint with SmolLM2's tokenizer, and the same model as Q8_0.gguf.
"""

import shutil
import sys
from pathlib import Path

from laneway_engine.checkpoint.hub import locate
from tests.support import ggufs, random_weights
from tests.support.daemons import REAL_MODEL

CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": 6 * [*3 * ["linear_attention"], "full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
    "eos_token_id": 2,
}

if __name__ == "__main__":
    folder = random_weights.write(CONFIG, Path(sys.argv[1]))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(locate(REAL_MODEL) / name, folder / name)
    ggufs.write_model(folder, folder / "Q8_0.gguf", kind="Q8_0")
