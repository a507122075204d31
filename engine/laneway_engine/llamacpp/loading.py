"""The llama.cpp engine is built here, as a daemon's Load message asks."""

import hashlib
import mmap
import os
from pathlib import Path
from typing import Any

import llama_cpp

from laneway_abi.llama import LlamaError, metadata, open_model
from laneway_abi.processes.packer import GGUF_CONTEXT
from laneway_abi.processes.plans import EXTRA_ROWS, EngineInfo, Load
from laneway_engine.contract import LoadError, check_context
from laneway_engine.huge_pages import ask_for_huge_pages
from laneway_engine.llamacpp.devices import explain_failure, find_gpus
from laneway_engine.llamacpp.engine import GgufEngine
from laneway_engine.llamacpp.memory import PAGE_TOKENS, SequenceSize, measure_sequence, plan_pool

_ATTENTION_SLOWDOWN = 3  # a float multiply-add costs about this many 8-bit ones
_SAMPLES, _SAMPLE_BYTES = 2048, 4096  # of each file, for the fingerprint
_TRIAL_CELLS = 256
_KV_TYPES = {
    "f32": llama_cpp.GGML_TYPE_F32,
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8": llama_cpp.GGML_TYPE_Q8_0,
    "q5_1": llama_cpp.GGML_TYPE_Q5_1,
    "q5_0": llama_cpp.GGML_TYPE_Q5_0,
    "q4_1": llama_cpp.GGML_TYPE_Q4_1,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}
_FLASH_ATTENTION = {
    "auto": llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    "on": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    "off": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


def load_engine(load: Load) -> tuple[GgufEngine, str]:
    """Load a GGUF, and return its engine and a description for the log, or raise LoadError."""
    gpus = find_gpus() if load.model.gpu_layers else []
    remedy = "put fewer layers on it with --gpu-layers, or take a smaller quantisation"
    try:
        model = _open_generative_model(load)
        size = _sequence_size(model, load)
        remedy = "lower --kv-tokens, --context, --micro-batch or --gpu-layers, or use --kv q8_0"
        return _build_engine(model, load, size, ", ".join(map(str, gpus)))
    except LlamaError as error:
        raise LoadError(explain_failure(error, gpus, remedy)) from None


def _open_generative_model(load: Load) -> Any:
    """Load a GGUF's weights, and return llama.cpp's handle to the model.

    Raise LoadError for an encoder, diffusion or non-causal model.
    """
    if not load.model.gpu_layers:
        for path in load.gguf_paths:
            with (
                Path(path).open("rb") as file,
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as weights,
            ):
                ask_for_huge_pages(weights, 0, len(weights))
    model = open_model(load.gguf_paths, gpu_layers=load.model.gpu_layers)
    architecture = metadata(model, "general.architecture")
    if (
        llama_cpp.llama_model_has_encoder(model)
        or llama_cpp.llama_model_is_diffusion(model)
        or metadata(model, f"{architecture}.attention.causal") == "false"
    ):
        raise LoadError(f"a {architecture} model does not generate one token after another")
    return model


def _build_engine(
    model: Any, load: Load, size: SequenceSize, device: str
) -> tuple[GgufEngine, str]:
    """Give an opened model its KV pool, and return the engine and its description."""
    trained = llama_cpp.llama_model_n_ctx_train(model)
    check_context(load.model.context, trained)
    context = load.model.context or min(trained, GGUF_CONTEXT)
    recurrent = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
    # llama.cpp parks only the last window of a sliding layer, so an earlier cut would leave a gap.
    sliding = 0 < llama_cpp.llama_model_n_swa(model) < context
    pool = plan_pool(load, context, size, recurrent=recurrent)
    llama_context = _new_llama_context(
        model, load, cells=pool.cells, rows=load.max_rows, lanes=pool.lanes, shared=pool.shared
    )
    info = EngineInfo(
        fingerprint=_fingerprint(load),
        kernels="llama.cpp",
        weights=llama_cpp.llama_ftype_name(llama_cpp.llama_model_ftype(model)).decode(),
        vocabulary=llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model)),
        context=context,
        page_tokens=PAGE_TOKENS,
        pages=pool.tokens // PAGE_TOKENS,
        lanes=pool.lanes,
        max_sequences=pool.max_sequences,
        kv_bytes=pool.size_bytes,
        attention_parity=_attention_parity(model),
        can_cut=not (recurrent or sliding),
        can_undo=not recurrent,
        forks_share=False,
        reproducible=False,
        device=device,
    )
    return GgufEngine(llama_context, info, shared_pool=pool.shared), (
        f"{llama_cpp.llama_model_n_layer(model)} {metadata(model, 'general.architecture')} layers "
        f"on llama.cpp{device and f' with {device}'}, {info.weights} weights, "
        f"{load.threads} threads ({load.decode_threads} for decode), "
        f"{load.model.kv} KV pool of {pool.tokens:,} tokens "
        f"{'shared by' if pool.shared else 'divided among'} {pool.lanes} lanes"
    )


def _sequence_size(model: Any, load: Load) -> SequenceSize:
    """Return the memory that a sequence takes, as measured in a temporary llama.cpp context."""
    trial = _new_llama_context(model, load, cells=_TRIAL_CELLS, rows=2, lanes=1, shared=True)
    try:
        return measure_sequence(trial)
    finally:
        llama_cpp.llama_free(trial)


def _attention_parity(model: Any) -> float:
    """Estimate the sequence length at which attention is half the cost of the next token."""
    layers, heads = llama_cpp.llama_model_n_layer(model), llama_cpp.llama_model_n_head(model)
    head_dim = int(
        metadata(model, f"{metadata(model, 'general.architecture')}.attention.key_length")
        or llama_cpp.llama_model_n_embd(model) // max(1, heads)
    )
    position_products = max(1, 2 * layers * heads * head_dim)
    return int(llama_cpp.llama_model_n_params(model)) / position_products / _ATTENTION_SLOWDOWN


def _new_llama_context(
    model: Any, load: Load, *, cells: int, rows: int, lanes: int, shared: bool
) -> Any:
    """Make a llama.cpp context with KV for `cells` tokens, and steps of up to `rows` tokens.

    With `shared`, the lanes use one KV pool, and otherwise each has an equal part. Raise LlamaError
    on failure.
    """
    p = llama_cpp.llama_context_default_params()
    p.n_ctx = max(cells, rows)  # or llama.cpp would shrink the batch
    p.n_batch, p.n_ubatch = rows, load.model.micro_batch
    p.n_seq_max = lanes
    p.n_outputs_max, p.n_outputs_max_per_seq = min(rows, load.lanes + EXTRA_ROWS), 0
    p.n_threads, p.n_threads_batch = load.decode_threads, load.threads
    p.type_k = p.type_v = _KV_TYPES[load.model.kv]
    p.flash_attn_type = _FLASH_ATTENTION[load.model.flash_attention]
    p.kv_unified = shared
    p.swa_full = True  # so every layer has a cell for each token, as `SequenceSize` assumes
    if not (context := llama_cpp.llama_init_from_model(model, p)):
        raise LlamaError(f"make a {load.model.kv} KV pool of {cells:,} tokens")
    return context


def _fingerprint(load: Load) -> str:
    """Return a hash of llama.cpp's version, the KV type, and each file's size and contents.

    Only samples of the contents are read, spread evenly so that every large tensor has some.
    """
    digest = hashlib.sha256(f"{llama_cpp.__version__} {load.model.kv}".encode())
    for path in load.gguf_paths:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(f" {size} ".encode())
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
