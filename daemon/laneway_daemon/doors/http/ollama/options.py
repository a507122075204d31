"""Ollama's `options` are translated into Laneway's request options."""

from msgspec import Struct

from laneway_daemon.doors.http.translation.fields import Json, read_fields, with_whole_numbers
from laneway_daemon.doors.http.translation.sampling import (
    OTHER_SAMPLERS,
    SHARED_OPTIONS,
    read_shared_options,
    without_empty_stops,
)

_LOADING = {  # how a model is loaded, which is the operator's choice
    *("num_keep", "num_batch", "num_gpu", "num_thread", "main_gpu", "numa", "low_vram"),
    *("f16_kv", "use_mmap", "use_mlock", "logits_all"),
}
_NEUTRAL_VALUES: dict[str, list[object]] = OTHER_SAMPLERS | {
    "vocab_only": [False],
    "embedding_only": [False],
}


class _Options(Struct):
    """These are the fields of Ollama's `options` besides the SHARED_OPTIONS."""

    num_predict: int = -1
    num_ctx: int = 0
    stop: str | list[str] = []
    reasoning_effort: str | None = None


def translate_options(fields: Json) -> Json:
    """Translate Ollama's `options` object into Laneway's request options.

    Those about loading a model are accepted unread. Others that cannot be honoured raise an Error.
    """
    fields = with_whole_numbers(fields)
    accepted = {*SHARED_OPTIONS, *_LOADING, "penalize_newline"}  # Ollama has dropped the last
    own = read_fields(fields, _Options, accepted, _NEUTRAL_VALUES, at="options.")
    options = read_shared_options(fields) | {
        "stop": without_empty_stops(own.stop),
        "max_tokens": own.num_predict if own.num_predict >= 0 else None,
        "truncate_to": own.num_ctx if own.num_ctx > 0 else None,
        "reasoning_effort": own.reasoning_effort or None,
    }
    if fields.get("seed") == -1:  # asks for a random one
        del options["seed"]
    return options
