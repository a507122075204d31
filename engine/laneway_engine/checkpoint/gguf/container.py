"""A GGUF's files are opened as one set of metadata and tensors, checked against their sizes."""

import math
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from laneway_engine.checkpoint.gguf.header import Header, HeaderReader, damaged, quoted
from laneway_engine.checkpoint.gguf.tensor_types import BLOCK_SIZES, TYPE_NAMES
from laneway_engine.contract import LoadError

_DEFAULT_ALIGNMENT = 32

_Stamp = tuple[int, ...]  # changes whenever a file is written to or replaced


class TensorInfo(NamedTuple):
    """This says what one tensor of a GGUF is, and where its bytes lie."""

    type: str  # such as "Q4_K", or "number 99" for a type that is unknown
    shape: tuple[int, ...]  # as NumPy has it, so a matrix is (rows, columns)
    path: Path
    offset: int  # from the start of the file
    size: int  # in bytes, or 0 if the type is unknown


@dataclass(frozen=True)
class GgufFile:
    """This holds the headers of a GGUF, which may be split over several files.

    A metadata value is a number, a bool, a string, or a list of one of those. In a list's strings,
    bytes that are not UTF-8 are kept as Python's `surrogateescape` keeps them.
    """

    paths: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    _stamps: dict[Path, _Stamp]  # as they were before the headers were read

    def read(self, tensor: TensorInfo, start: int, size: int) -> bytes:
        """Return `size` of a tensor's bytes, from its byte `start`. Threads may read at once.

        Raise LoadError if the file has changed since its header was read. The file is not mapped,
        because a mapped file that is cut short kills its reader.
        """
        with _opened(tensor.path) as file:
            file.seek(tensor.offset + start)
            data = file.read(size)
            if len(data) < size or _stamp(file) != self._stamps[tensor.path]:
                raise LoadError(
                    f"{tensor.path} was cut short, changed or replaced while it was being read"
                )
        return data


def read_gguf(paths: Sequence[Path]) -> GgufFile:
    """Read the headers of a GGUF's files, which are given in order, but none of their weights.

    Raise LoadError if a file is unreadable, no GGUF, cut short or damaged, or if the files are not
    all the parts of one model.
    """
    metadata: dict[str, Any] = {}
    tensors: dict[str, TensorInfo] = {}
    stamps = {}
    for index, path in enumerate(paths):
        with _opened(path) as file:
            stamps[path], file_bytes = _stamp(file), os.fstat(file.fileno()).st_size
            header = HeaderReader(file, str(path), file_bytes).read()
        if index == 0:
            metadata = header.metadata
        _check_part(paths, index, header.metadata, metadata)
        for name, tensor in _locate_tensors(path, header, file_bytes):
            if name in tensors:
                first = tensors[name].path
                again = "twice" if first == path else f"that {first} has too"
                raise damaged(path, f"it has the tensor {quoted(name)} {again}")
            tensors[name] = tensor
    if len(paths) > 1 and (total := metadata.get("split.tensors.count")) != len(tensors):
        raise LoadError(
            f"the parts of {paths[0]} do not belong together: they hold {len(tensors)} tensors, "
            f"and the first expects {quoted(total)}"
        )
    return GgufFile(list(paths), metadata, tensors, stamps)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """Open a regular file for reading, and turn any failure to open or read it into a LoadError."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for its writer
            raise LoadError(f"{path} is not a regular file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None


def _stamp(file: BinaryIO) -> _Stamp:
    """Return the identity, size and times of an open file."""
    s = os.fstat(file.fileno())
    return s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns


def _check_part(
    paths: Sequence[Path], index: int, own: dict[str, Any], first: dict[str, Any]
) -> None:
    """Raise LoadError unless a file's `own` metadata puts it at `index` among `paths`.

    `first` is the first file's metadata. A file that was merged from parts has a count of 0.
    """
    path, count, number = paths[index], own.get("split.count") or 1, own.get("split.no", 0)
    if type(count) is not int or type(number) is not int:
        raise damaged(path, "its split.count or split.no is not a whole number")
    if len(paths) == 1 and count > 1:
        raise LoadError(
            f"{path} is only part {number + 1} of {count} of a model; the parts must lie in one "
            f"folder, with names that end as in -00001-of-{count:05}.gguf"
        )
    if len(paths) > 1 and (number, count) != (index, len(paths)):
        raise LoadError(
            f"{path} is named as part {index + 1} of {len(paths)}, "
            f"but it holds part {number + 1} of {count}"
        )
    total = "split.tensors.count"
    if index and own.get(total, first.get(total)) != first.get(total):
        raise LoadError(f"{path} is a part of another model than {paths[0]}")


def _locate_tensors(path: Path, header: Header, file_bytes: int) -> list[tuple[str, TensorInfo]]:
    """Return the name and place of each tensor in one file.

    As in llama.cpp, each must start at the first aligned byte after the one before it. That exposes
    a false type, shape or offset. Raise LoadError if one does not, or if the file ends too soon.
    """
    alignment = header.metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(path, f"its alignment, {quoted(alignment)}, is not a power of two")
    data_start = header.size + -header.size % alignment
    located = []
    end, end_is_known = 0, True  # of the tensors so far, from `data_start`
    for name, shape, type_number, offset in header.tensors:
        expected = end + -end % alignment
        if offset < expected or (offset > expected and end_is_known):
            fault = "overlaps" if offset < end else "does not follow"
            raise damaged(
                path,
                f"the tensor {quoted(name)} {fault} the data before it: "
                f"its offset is {offset:,}, and the sizes so far imply {expected:,}",
            )
        kind, size = TYPE_NAMES.get(type_number, f"number {type_number}"), 0
        if block := BLOCK_SIZES.get(kind):
            if math.prod(shape[-1:]) % block.weights:
                raise damaged(
                    path,
                    f"the tensor {quoted(name)} has the shape {list(shape)}, "
                    f"but {kind} needs rows that are a multiple of {block.weights}",
                )
            size = math.prod(shape) // block.weights * block.bytes
        located.append((name, TensorInfo(kind, shape, path, data_start + offset, size)))
        end, end_is_known = offset + size, block is not None
    if located and data_start + end > file_bytes:
        raise LoadError(
            f"{path} is cut short or damaged: it has {file_bytes:,} bytes, "
            f"and its tensors need {data_start + end:,}; download it again"
        )
    return located
