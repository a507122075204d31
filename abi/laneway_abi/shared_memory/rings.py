"""Rings of fixed-size slots, and the generation-checked references into them.

A ring has one writer. It fills the slots in turn, and reuses only those that were released. The
generation check is a guard against a mistake in that bookkeeping, not the bookkeeping itself.
"""

import secrets
from array import array
from collections.abc import Iterable
from ctypes import c_size_t

import numpy as np
from numpy.typing import NDArray

from laneway_abi.shared_memory import atomics
from laneway_abi.shared_memory.references import RingRef, RingShape, TokenRef
from laneway_abi.shared_memory.regions import Region

WORD_BYTES = 4
_LINE_BYTES = 64  # a slot is a header line and then whole lines of data


class RingError(Exception):
    """A reference that does not lead to its data."""


class UnknownRing(RingError):
    pass


class OutOfBounds(RingError):
    pass


class StaleGeneration(RingError):
    def __init__(self, reference: int, current: int) -> None:
        super().__init__(f"the reference has generation {reference}, and its slot has {current}")
        self.reference = reference
        self.current = current


class RingFull(Exception):
    """A write that would recycle a slot that was not released."""


def new_shape(slots: int, slot_words: int) -> RingShape:
    """Ids are random, so no reference from an earlier worker or daemon can pass."""
    return RingShape(secrets.randbits(63), slots, slot_words)


def _slot_bytes(shape: RingShape) -> int:
    return _LINE_BYTES * (1 - (-shape.slot_words * WORD_BYTES // _LINE_BYTES))


def ring_bytes(shape: RingShape) -> int:
    return shape.slots * _slot_bytes(shape)


class _Ring:
    def __init__(self, shape: RingShape, region: Region) -> None:
        if region.size < ring_bytes(shape):
            raise OutOfBounds(f"{shape} does not fit in {region.size} bytes")
        self.shape = shape
        self._region = region
        self._stride = _slot_bytes(shape)

    def _slot(self, index: int) -> int:
        return self._region.address + index * self._stride


class RingWriter(_Ring):
    def __init__(self, shape: RingShape, region: Region) -> None:
        super().__init__(shape, region)
        if not region.writable:
            raise PermissionError("the ring's memory is read-only")
        self._generation = 0
        self._held = 0

    @property
    def free_slots(self) -> int:
        return self.shape.slots - self._held

    def release(self, keep: int = 0) -> None:
        """Frees every slot but the newest `keep`. Readers finish with slots in order."""
        self._held = min(self._held, keep)

    def write_tokens(self, tokens: list[int]) -> list[TokenRef]:
        """Takes as many slots as the tokens need, or none."""
        size = self.shape.slot_words
        self._require(-(-len(tokens) // size))
        references = []
        for start in range(0, len(tokens), size):
            piece = array("I", tokens[start : start + size])
            index = self._write(piece.tobytes())
            references.append(TokenRef(self.shape.ring_id, index, len(piece), self._generation))
        return references

    def write_row(self, row: NDArray[np.float32]) -> RingRef:
        return self.write_slot(row.tobytes())

    def write_slot(self, data: bytes) -> RingRef:
        if len(data) != self.shape.slot_words * WORD_BYTES:
            raise OutOfBounds(f"a row of {len(data)} bytes does not fill a slot of {self.shape}")
        self._require(1)
        return RingRef(self.shape.ring_id, self._write(data), self._generation)

    def _require(self, slots: int) -> None:
        if slots > self.free_slots:
            raise RingFull(f"{slots} slots are needed and {self.free_slots} are free")

    def _write(self, data: bytes) -> int:
        index = self._generation % self.shape.slots
        self._generation += 1
        self._held += 1
        atomics.slot_write(self._slot(index), self._generation, data, len(data))
        return index


class RingReader(_Ring):
    def read_tokens(self, references: Iterable[TokenRef]) -> list[int]:
        return [word for reference in references for word in self._read(reference, reference.count)]

    def read_rows(self, references: Iterable[RingRef]) -> NDArray[np.float32]:
        width = self.shape.slot_words
        rows = bytearray().join(self._read(reference, width) for reference in references)
        return np.frombuffer(rows, np.float32).reshape(-1, width)

    def read_slot(self, reference: RingRef) -> bytes:
        return self._read(reference, self.shape.slot_words).tobytes()

    def _read(self, reference: TokenRef | RingRef, count: int) -> "array[int]":
        if reference.ring_id != self.shape.ring_id:
            raise UnknownRing(f"{reference} is not for ring {self.shape.ring_id}")
        if not (0 <= reference.index < self.shape.slots and 0 < count <= self.shape.slot_words):
            raise OutOfBounds(f"{reference} lies outside {self.shape}")
        words, size = array("I", [0]) * count, c_size_t(count * WORD_BYTES)
        slot = self._slot(reference.index)
        current = atomics.slot_read(slot, reference.generation, words.buffer_info()[0], size)
        if current != reference.generation or current == 0:
            raise StaleGeneration(reference.generation, current)
        if size.value != count * WORD_BYTES:
            raise OutOfBounds(f"{reference} names a slot of {size.value // WORD_BYTES} words")
        return words
