"""A worker or a text process opens a GGUF with llama.cpp through these functions.

They need the extra `gguf`.
"""

import os
from collections import deque
from collections.abc import Sequence
from ctypes import addressof, c_char_p, c_void_p, create_string_buffer
from typing import Any

import llama_cpp

_ERROR = 4  # ggml's log level
_META_BYTES = 256
_NO_DEVICES = c_void_p()
_errors: deque[str] = deque(maxlen=16)


def _record_error(level: int, text: bytes, _: object) -> None:
    """Keep a line of llama.cpp's log for the next `LlamaError`, if it is at the error level."""
    if level == _ERROR:
        _errors.append(text.decode(errors="replace").strip()[:300])


_callback = llama_cpp.llama_log_callback(_record_error)
llama_cpp.llama_log_set(_callback, None)


class LlamaError(Exception):
    """A call into llama.cpp failed. The message quotes the first error that llama.cpp logged.

    `doing` says what the call was for, and `logged` holds all the errors that llama.cpp logged.
    """

    def __init__(self, doing: str) -> None:
        self.doing, self.logged = doing, list(_errors)
        cause = _errors[0].partition(": ")[2] if _errors else "it gave no reason"
        _errors.clear()
        super().__init__(f"llama.cpp cannot {doing}: {cause}")


def open_model(paths: Sequence[str], *, gpu_layers: int = 0, vocab_only: bool = False) -> Any:
    """Load a GGUF with llama.cpp, and return the model's pointer or raise `LlamaError`.

    `paths` lists the GGUF's file, or all the files of a split one in order.
    """
    parameters = llama_cpp.llama_model_default_params()
    parameters.n_gpu_layers, parameters.vocab_only = gpu_layers, vocab_only
    if not gpu_layers:  # an empty list, or a GPU build would still use its device for large batches
        parameters.devices = addressof(_NO_DEVICES)
    names = (c_char_p * len(paths))(*map(os.fsencode, paths))
    if not (model := llama_cpp.llama_model_load_from_splits(names, len(paths), parameters)):
        raise LlamaError(f"load {os.path.realpath(paths[0])}")
    return model


def metadata(model: Any, key: str) -> str | None:
    """Return a GGUF metadata value as text, cut to 255 bytes, or None if the key is missing."""
    value = create_string_buffer(_META_BYTES)
    found = llama_cpp.llama_model_meta_val_str(model, key.encode(), value, _META_BYTES) >= 0
    return value.value.decode(errors="replace") if found else None
