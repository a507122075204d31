"""A GGUF file opens with a header: typed metadata, and then a table of its tensors.

The `gguf` package takes many seconds over a large vocabulary, and a header is read at every start.
"""

import struct
from typing import Any, BinaryIO, NamedTuple

from laneway_engine.contract import LoadError

# These bound the time and memory that a header can cost. Gemma 4's, with 262,144 tokens, takes
# 16 MB and holds 1.3 million values.
MAX_HEADER_BYTES = 128 * 2**20
MAX_ARRAY_VALUES = 2**22  # in all arrays together
MAX_ENTRIES = 2**16  # of metadata keys, and of tensors
MAX_NAME_BYTES = 2**16 - 1  # GGUF's own limit for a key
MAX_DIMENSIONS = 4

_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")  # GGML, GGMF, GGJT and their adapters
_NUMBER_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # as `struct` has them
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_READ_AHEAD = 2**20


class TensorEntry(NamedTuple):
    """This is one row of a header's table of tensors, which is not yet checked against the file."""

    name: str
    shape: tuple[int, ...]  # as NumPy has it, so a matrix is (rows, columns)
    type_number: int
    offset: int  # from the start of the tensors' data


class Header(NamedTuple):
    """This holds the decoded header of one GGUF file, and its size in bytes."""

    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    size: int


def quoted(text: object) -> str:
    """Return a value from a GGUF as it may appear in a message: escaped, and cut if it is long."""
    shown = repr(text[:80] if isinstance(text, str | list) else text)
    return shown if len(shown) <= 80 else f"{shown[:77]}..."


class HeaderReader:
    """This decodes the header of one open file. `name` is what its errors call the file."""

    def __init__(self, file: BinaryIO, name: str, file_bytes: int) -> None:
        self._file, self._name, self._file_bytes = file, name, file_bytes
        self._buffer, self._at = b"", 0  # the bytes read ahead, and the next one to decode
        self._buffer_offset = 0  # in the file
        self._values_left = MAX_ARRAY_VALUES
        self._subject = "the header"  # what is being decoded

    def read(self) -> Header:
        """Return the header, or raise LoadError if it is damaged, too large or not a GGUF's."""
        self._check_format()
        tensor_count, key_count = self._numbers("Q", 2)
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(
                f"it claims {tensor_count:,} tensors and {key_count:,} metadata keys, "
                f"and the limit for each is {MAX_ENTRIES:,}"
            )
        metadata: dict[str, Any] = {}
        for number in range(1, key_count + 1):
            key = self._entry_name(f"metadata key {number} of {key_count}")
            if key in metadata:
                raise self._damaged(f"it has the metadata key {quoted(key)} twice")
            metadata[key] = self._value()
        tensors = [
            self._tensor(self._entry_name(f"tensor {number} of {tensor_count}"))
            for number in range(1, tensor_count + 1)
        ]
        return Header(metadata, tensors, self._buffer_offset + self._at)

    def _check_format(self) -> None:
        """Read the magic and the version, and raise LoadError unless they are GGUF 2's or 3's."""
        magic = self._take(min(4, self._file_bytes))
        if magic in _OLD_MAGICS:
            raise LoadError(
                f"{self._name} is in a GGML format that GGUF replaced; use a GGUF of the model"
            )
        if magic != b"GGUF":
            raise LoadError(f"{self._name} is not a GGUF file{'' if magic else ': it is empty'}")
        (version,) = self._numbers("I")
        if version and not version & 0xFFFF:
            raise LoadError(f"{self._name} is a big-endian GGUF; use a little-endian one")
        if version not in (2, 3):
            raise LoadError(f"{self._name} is a GGUF of version {version}; 2 and 3 are supported")

    def _entry_name(self, entry: str) -> str:
        """Read the name of a metadata key or a tensor. Until it is read, errors call it `entry`."""
        self._subject = f"the name of {entry}"
        (length,) = self._numbers("Q")
        if not 0 < length <= MAX_NAME_BYTES:
            raise self._damaged(f"{self._subject} claims {length:,} bytes")
        name = self._take(length).decode(errors="replace")
        self._subject = quoted(name)
        return name

    def _tensor(self, name: str) -> TensorEntry:
        """Read the rest of a tensor's entry, after its name."""
        (dimensions,) = self._numbers("I")
        if dimensions > MAX_DIMENSIONS:
            raise self._damaged(f"the tensor {self._subject} claims {dimensions:,} dimensions")
        shape = self._numbers("Q", dimensions)[::-1]
        return TensorEntry(name, shape, *self._numbers("I"), *self._numbers("Q"))

    def _value(self) -> Any:
        """Read one metadata value with its type, and return it as a number, string or list."""
        (kind,) = self._numbers("I")
        if kind == _STRING:
            return self._strings(1, "replace")[0]
        if kind != _ARRAY:
            return self._numbers(self._number_format(kind))[0]
        (kind,), (count,) = self._numbers("I"), self._numbers("Q")
        self._values_left -= count
        if self._values_left < 0:
            raise self._damaged(
                f"{self._subject} claims {count:,} values, "
                f"and the limit for all arrays together is {MAX_ARRAY_VALUES:,}"
            )
        if kind == _STRING:
            return self._strings(count, "surrogateescape")
        return list(self._numbers(self._number_format(kind), count))

    def _number_format(self, kind: int) -> str:
        """Return `struct`'s letter for a type of number, or raise LoadError for any other type."""
        if kind == _ARRAY:
            raise self._damaged(f"{self._subject} nests arrays, which llama.cpp does not allow")
        if kind not in _NUMBER_FORMATS:
            raise self._damaged(f"{self._subject} has the unknown type {kind}")
        return _NUMBER_FORMATS[kind]

    def _numbers(self, letter: str, count: int = 1) -> tuple[Any, ...]:
        """Read `count` numbers of the type that `struct` knows as `letter`."""
        return struct.unpack(f"<{count}{letter}", self._take(count * struct.calcsize(letter)))

    def _strings(self, count: int, errors: str) -> list[str]:
        """Read `count` strings, treating bytes that are not UTF-8 as `errors` says.

        Nearly all of a header's time goes here, so a string that is in the buffer costs no call.
        """
        strings: list[str] = []
        length_at, buffer, at = _LENGTH.unpack_from, self._buffer, self._at
        end = len(buffer)
        for _ in range(count):
            start = at + 8
            if start <= end and (stop := start + length_at(buffer, at)[0]) <= end:
                strings.append(buffer[start:stop].decode("utf-8", errors))
                at = stop
            else:
                self._at = at
                strings.append(self._take(*self._numbers("Q")).decode("utf-8", errors))
                buffer, at, end = self._buffer, self._at, len(self._buffer)
        self._at = at
        return strings

    def _take(self, size: int) -> bytes:
        """Return the next `size` bytes. Raise LoadError if they pass the file's end or a limit."""
        if self._at + size > len(self._buffer):
            offset = self._buffer_offset + self._at
            if offset + size > self._file_bytes:
                raise LoadError(
                    f"{self._name} is cut short or damaged: {self._subject} runs to byte "
                    f"{offset + size:,} of a file of {self._file_bytes:,}; download it again"
                )
            if offset + size > MAX_HEADER_BYTES:
                raise self._damaged(
                    f"{self._subject} runs past the limit of {MAX_HEADER_BYTES:,} bytes of header"
                )
            self._file.seek(offset)
            self._buffer = self._file.read(min(max(size, _READ_AHEAD), MAX_HEADER_BYTES - offset))
            self._buffer_offset, self._at = offset, 0
            if len(self._buffer) < size:
                raise LoadError(f"{self._name} was cut short while it was being read")
        self._at += size
        return self._buffer[self._at - size : self._at]

    def _damaged(self, cause: str) -> LoadError:
        """Return the error for a header that breaks the format or a limit."""
        return damaged(self._name, cause)


def damaged(name: object, cause: str) -> LoadError:
    """Return the error for a GGUF file that contradicts itself or its format."""
    return LoadError(f"{name} is damaged: {cause}")
