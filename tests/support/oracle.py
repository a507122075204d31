"""Slow NumPy versions of the engine's operations, in float64."""

import numpy as np


def norm(x, weight, epsilon):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def gated_silu(gate, up):
    return gate * (0.5 + 0.5 * np.tanh(gate.astype(np.float64) / 2)) * up


def gated_gelu(gate, up):
    x = gate.astype(np.float64)
    return x * (0.5 + 0.5 * np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) * up


def rope(x, positions, frequencies):
    """x is (tokens, heads, dim)."""
    angles = (np.float32(positions)[:, None] * np.float32(frequencies)).astype(np.float64)[:, None]
    a, b = np.split(x, 2, axis=-1)
    return np.concatenate(
        [a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)], -1
    )


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def as_cached(x, kv_type):
    if kv_type != "q8":
        return x.astype({"f16": np.float16, "f32": np.float32}[kv_type]).astype(np.float64)
    blocks = np.split(x, range(32, x.shape[-1], 32), axis=-1)
    scales = [abs(block).max(-1, keepdims=True) * np.float32(1 / 127) for block in blocks]
    rounded = [np.rint(b * (1 / s)) * s for b, s in zip(blocks, scales, strict=True)]
    return np.concatenate(rounded, -1).astype(np.float64)


def attention(q, k, v, kv_type="f16", window=0):
    """Causal, over keys and values rounded to the cache's type. Each is (tokens, heads, dim)."""
    group = q.shape[1] // k.shape[1]
    k, v = (np.repeat(as_cached(x, kv_type), group, 1).transpose(1, 0, 2) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])
    seen = np.tri(len(q), dtype=bool) & ~np.tri(len(q), k=-(window or len(q)), dtype=bool)
    weights = np.exp(log_softmax(np.where(seen, scores, -np.inf)))
    return (weights @ v).transpose(1, 0, 2).reshape(len(q), -1)


def llama(c, tensors, tokens):
    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def normed(x, name):
        return norm(x, tensors[f"{name}.weight"], c["rms_norm_eps"])

    dim = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    turn = np.arange(len(tokens)), c["rope_theta"] ** (-np.arange(0, dim, 2) / dim)
    x = tensors["model.embed_tokens.weight"][tokens]
    for layer in range(c["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        h = normed(x, f"{at}.input_layernorm")
        q, k, v = (linear(h, f"{at}.self_attn.{p}_proj").reshape(len(x), -1, dim) for p in "qkv")
        x = x + linear(attention(rope(q, *turn), rope(k, *turn), v), f"{at}.self_attn.o_proj")
        h = normed(x, f"{at}.post_attention_layernorm")
        h = gated_silu(linear(h, f"{at}.mlp.gate_proj"), linear(h, f"{at}.mlp.up_proj"))
        x = x + linear(h, f"{at}.mlp.down_proj")
    return linear(
        normed(x, "model.norm"), "model.embed_tokens" if c["tie_word_embeddings"] else "lm_head"
    )
