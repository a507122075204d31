"""Ollama's `options` are translated into Laneway's request options."""

from msgspec import Struct

from laneway_abi.errors import Unsupported
from laneway_daemon.doors.http.translation.fields import (
    SHARED_OPTIONS,
    Json,
    read_fields,
    read_shared_options,
)

_LOADING = {  # how a model is loaded, which is the operator's choice; no prompt is ever cut
    "num_ctx",
    "num_keep",
    "num_batch",
    "num_gpu",
    "num_thread",
    "main_gpu",
    "numa",
    "low_vram",
    "f16_kv",
    "use_mmap",
    "use_mlock",
    "logits_all",
}
_ACCEPTED = {*SHARED_OPTIONS, *_LOADING, "mirostat_tau", "mirostat_eta"}  # idle while mirostat is 0
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "mirostat": [0],
    "tfs_z": [1],
    "typical_p": [1],
    "penalize_newline": [True],
    "vocab_only": [False],
    "embedding_only": [False],
}
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class _Options(Struct):
    """These are the fields of Ollama's `options` that `translate_options` parses itself.

    The others are SHARED_OPTIONS, or are ignored or refused.
    """

    num_predict: int = -1
    stop: str | list[str] = []
    repeat_penalty: float | None = None
    repeat_last_n: int = -1  # the whole context


def translate_options(fields: Json) -> Json:
    """Translate Ollama's `options` object into Laneway's request options.

    Those about loading a model, such as `num_ctx`, are ignored. Others that cannot be honoured
    raise an Error.
    """
    own = read_fields(fields, _Options, _ACCEPTED, _NEUTRAL_VALUES, at="options.")
    options = read_shared_options(fields) | {"stop": own.stop}
    if fields.get("seed") == -1:  # asks for a random one
        del options["seed"]
    if own.num_predict >= 0:
        options["max_tokens"] = own.num_predict
    if own.repeat_penalty is not None:
        options["repetition_penalty"] = own.repeat_penalty
    if own.repeat_last_n == 0:
        options |= _NO_PENALTIES
    penalised = any(options.get(name, off) != off for name, off in _NO_PENALTIES.items())
    if own.repeat_last_n > 0 and penalised:
        raise Unsupported.of_field(
            "options.repeat_last_n", "a penalty has no window here; give -1 or 0"
        )
    return options
