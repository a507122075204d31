"""Builds the llama.cpp engine that a daemon asked for."""

import hashlib
import mmap
import os
from typing import Any, BinaryIO, NamedTuple

import llama_cpp

from laneway_abi.llama import LlamaError, metadata, open_model
from laneway_abi.processes.packer import GGUF_CONTEXT
from laneway_abi.processes.plans import EXTRA_ROWS, EngineInfo, Load
from laneway_engine.contract import LoadError, check_context
from laneway_engine.gguf.engine import GgufEngine
from laneway_engine.huge_pages import ask_for_huge_pages

_PAGE_TOKENS = 32  # llama.cpp has no pages; the daemon counts in these
_CACHED_SEQUENCES = 256
_CACHED_STATES = 4  # a recurrent state is large however short its sequence
_ENOUGH_LANES = 8  # on a CPU, llama.cpp gains little from a larger batch
_MOST_DEFAULT_BYTES = 2**32  # that lanes and their cache may take to be apart, unless asked
_CELL_PADDING = 256
_SMALLEST_DEFAULT_TOKENS = 512
_ATTENTION_SLOWDOWN = 3
_SAMPLE_BYTES = 2**20
_KV_TYPES = {  # ggml's type, and its bits for each value
    "f32": (llama_cpp.GGML_TYPE_F32, 32),
    "f16": (llama_cpp.GGML_TYPE_F16, 16),
    "q8": (llama_cpp.GGML_TYPE_Q8_0, 8.5),
    "q5_1": (llama_cpp.GGML_TYPE_Q5_1, 6),
    "q5_0": (llama_cpp.GGML_TYPE_Q5_0, 5.5),
    "q4_1": (llama_cpp.GGML_TYPE_Q4_1, 5),
    "q4_0": (llama_cpp.GGML_TYPE_Q4_0, 4.5),
}
_FLASH_ATTENTION = {
    "auto": llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    "on": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    "off": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


class _Pool(NamedTuple):
    tokens: int
    lanes: int
    shared: bool  # or each lane has an equal part


def _plan_pool(load: Load, window: int, token_bytes: int) -> _Pool:
    """Lanes are faster apart, since in a shared pool each one's attention scans the cells of all.

    But then each needs room for a whole window, which llama.cpp takes at once.
    """
    enough_lanes = min(load.lanes, _ENOUGH_LANES)
    affordable = max(_SMALLEST_DEFAULT_TOKENS, load.kv_budget_bytes // token_bytes)
    tokens = load.model.kv_tokens or enough_lanes * window
    if not load.model.kv_tokens and tokens > min(affordable, _MOST_DEFAULT_BYTES // token_bytes):
        tokens = min(tokens, max(window, GGUF_CONTEXT), affordable)
    if (apart := min(load.lanes, tokens // window)) >= enough_lanes:
        return _Pool(tokens, apart, shared=False)
    return _Pool(tokens, load.lanes, shared=True)


def load_engine(file: BinaryIO, load: Load) -> tuple[GgufEngine, str]:
    """The engine, and its description for the log."""
    if load.model.gpu_layers and not llama_cpp.llama_supports_gpu_offload():
        raise LoadError(
            "--gpu-layers: llama.cpp finds no GPU; llama-cpp-python must be built for one, as with "
            "CMAKE_ARGS=-DGGML_CUDA=on"
        )
    try:
        return _load(file, load)
    except LlamaError as error:
        raise LoadError(str(error)) from None


def _load(file: BinaryIO, load: Load) -> tuple[GgufEngine, str]:
    if not load.model.gpu_layers:
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as weights:
            ask_for_huge_pages(weights, 0, len(weights))
    assert load.gguf_path
    model = open_model(load.gguf_path, gpu_layers=load.model.gpu_layers)
    architecture = metadata(model, "general.architecture")
    if (
        llama_cpp.llama_model_has_encoder(model)
        or llama_cpp.llama_model_is_diffusion(model)
        or metadata(model, f"{architecture}.attention.causal") == "false"
    ):
        raise LoadError(f"a {architecture} model does not generate one token after another")
    trained = llama_cpp.llama_model_n_ctx_train(model)
    check_context(load.model.context, trained)
    window = load.model.context or min(trained, GGUF_CONTEXT)

    layers, heads = llama_cpp.llama_model_n_layer(model), llama_cpp.llama_model_n_head(model)
    head_dim = int(
        metadata(model, f"{architecture}.attention.key_length")
        or llama_cpp.llama_model_n_embd(model) // max(1, heads)
    )
    values = 2 * layers * llama_cpp.llama_model_n_head_kv(model) * head_dim
    token_bytes = max(1, int(2 * values * _KV_TYPES[load.model.kv][1] / 8))  # in a slot, and parked
    pool = _plan_pool(load, window, token_bytes)
    context, pages = (
        _new_context(model, load, pool, window),
        -(-pool.tokens // _PAGE_TOKENS),
    )

    can_cut = not (
        llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
    )
    position_products = max(1, 2 * layers * heads * head_dim)
    parity = llama_cpp.llama_model_n_params(model) / position_products / _ATTENTION_SLOWDOWN
    info = EngineInfo(
        fingerprint=_fingerprint(file, load),
        kernels="llama.cpp",
        weights=llama_cpp.llama_ftype_name(llama_cpp.llama_model_ftype(model)).decode(),
        vocabulary=llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model)),
        context=window,
        page_tokens=_PAGE_TOKENS,
        pages=pages,
        lanes=pool.lanes,
        max_sequences=pool.lanes + (_CACHED_SEQUENCES if can_cut else _CACHED_STATES),
        kv_bytes=pages * _PAGE_TOKENS * token_bytes,
        attention_parity=parity,
        can_cut=can_cut,
        forks_share=False,
        reproducible=False,
    )
    return GgufEngine(context, info, shared_pool=pool.shared), (
        f"{layers} {architecture} layers on llama.cpp, {info.weights} weights, "
        f"{load.threads} threads ({load.decode_threads} for decode), "
        f"{load.model.kv} KV pool of {pool.tokens:,} tokens "
        f"{'shared by' if pool.shared else 'divided among'} {pool.lanes} lanes"
    )


def _new_context(model: Any, load: Load, pool: _Pool, window: int) -> Any:
    p = llama_cpp.llama_context_default_params()
    cells = pool.tokens if pool.shared else pool.lanes * (window + -window % _CELL_PADDING)
    p.n_ctx = max(cells, load.max_rows)  # or llama.cpp would shrink the batch
    p.n_batch, p.n_ubatch = load.max_rows, load.model.micro_batch
    p.n_seq_max = pool.lanes
    p.n_outputs_max, p.n_outputs_max_per_seq = load.lanes + EXTRA_ROWS, 0
    p.n_threads, p.n_threads_batch = load.decode_threads, load.threads
    p.type_k = p.type_v = _KV_TYPES[load.model.kv][0]
    p.flash_attn_type = _FLASH_ATTENTION[load.model.flash_attention]
    p.kv_unified = pool.shared
    p.swa_full = True  # or a sliding window's sequence could not be cut
    if not (context := llama_cpp.llama_init_from_model(model, p)):
        raise LlamaError(f"make a {load.model.kv} KV pool of {cells:,} tokens")
    return context


def _fingerprint(file: BinaryIO, load: Load) -> str:
    """From the file's size and samples of it, so that a copy has the same one."""
    size = os.fstat(file.fileno()).st_size
    digest = hashlib.sha256(f"{llama_cpp.__version__} {load.model.kv} {size}".encode())
    for eighth in range(8):
        digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * eighth // 8))
    return digest.hexdigest()
