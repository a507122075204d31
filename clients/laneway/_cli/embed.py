"""`laneway embed` reads a text from each line, and writes their vectors."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import laneway
from laneway._inputs import FloatArray

_BATCH_LINES = 128
_INPUT_INDEX = re.compile(r"inputs\[(\d+)\]")


def read_lines(file: Path | None) -> dict[int, str]:
    """Return each line that is not blank, by its number, without the spaces at its end."""
    try:
        text = (file.read_bytes() if file else sys.stdin.buffer.read()).decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise laneway.InvalidRequest(
            f"cannot read {file or 'the input'} as UTF-8: {error}"
        ) from None
    lines = enumerate(re.split(r"\r\n?|\n", text), 1)
    return {number: line.rstrip() for number, line in lines if line.strip()}


def embed_lines(lines: dict[int, str], embed: Callable[[list[str]], FloatArray]) -> FloatArray:
    """Return the lines' vectors, under a progress bar. An error names its line by number."""
    numbers, texts, parts = list(lines), list(lines.values()), []
    console, columns = Console(stderr=True), Progress.get_default_columns()
    with Progress(
        *columns, MofNCompleteColumn(), console=console, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("Embedding", total=len(texts))
        for start in range(0, len(texts) or 1, _BATCH_LINES):
            try:
                parts.append(embed(texts[start : start + _BATCH_LINES]))
            except laneway.Error as error:
                if not (index := _INPUT_INDEX.fullmatch(error.field or "")):
                    raise
                line = f"line {numbers[start + int(index[1])]}"
                problem = (
                    str(error).replace(index[0], line).replace("set truncate", "use --truncate")
                )
                raise type(error)(problem) from None
            progress.advance(bar, len(parts[-1]))
    return np.concatenate(parts)


def write_vectors(lines: dict[int, str], vectors: FloatArray, out: BinaryIO, *, npy: bool) -> None:
    """Write NumPy's array, or else a line of JSON with each line's number, text and vector."""
    if npy:
        np.save(out, vectors)
        return
    for (number, text), vector in zip(lines.items(), vectors, strict=True):
        record = {"line": number, "text": text, "embedding": vector.tolist()}
        out.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
