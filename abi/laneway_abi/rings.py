"""Rings of fixed-size slots, and the generation-checked references into them.

A ring has one writer. It fills the slots in turn, and reuses only those that were released. The
generation check is a guard against a mistake in that bookkeeping, not the bookkeeping itself.
"""

import secrets
from collections.abc import Iterable, Sequence
from ctypes import c_size_t
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laneway_abi import atomics
from laneway_abi.memory import Region
from laneway_abi.references import RingRef, RingShape, TokenRef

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

    def write_tokens(self, tokens: Sequence[int] | NDArray[np.uint32]) -> list[TokenRef]:
        """Takes as many slots as the tokens need, or none."""
        words = np.asarray(tokens, np.uint32)
        size = self.shape.slot_words
        pieces = [words[start : start + size] for start in range(0, len(words), size)]
        self._require(len(pieces))
        ring_id = self.shape.ring_id
        return [TokenRef(ring_id, self._write(p), len(p), self._generation) for p in pieces]

    def write_row(self, row: NDArray[np.float32]) -> RingRef:
        if row.nbytes != self.shape.slot_words * WORD_BYTES:
            raise OutOfBounds(f"a row of {row.nbytes} bytes does not fill a slot of {self.shape}")
        self._require(1)
        return RingRef(self.shape.ring_id, self._write(row), self._generation)

    def _require(self, slots: int) -> None:
        if slots > self.free_slots:
            raise RingFull(f"{slots} slots are needed and {self.free_slots} are free")

    def _write(self, words: NDArray[Any]) -> int:
        index = self._generation % self.shape.slots
        self._generation += 1
        self._held += 1
        atomics.slot_write(self._slot(index), self._generation, words.tobytes(), words.nbytes)
        return index


class RingReader(_Ring):
    def read_tokens(self, references: Iterable[TokenRef]) -> NDArray[np.uint32]:
        pieces = [self._read(reference, reference.count) for reference in references]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint32), *pieces])

    def read_rows(self, references: Iterable[RingRef]) -> NDArray[np.float32]:
        width = self.shape.slot_words
        rows = [self._read(reference, width).view(np.float32) for reference in references]
        return np.array(rows, np.float32).reshape(-1, width)

    def _read(self, reference: TokenRef | RingRef, count: int) -> NDArray[np.uint32]:
        if reference.ring_id != self.shape.ring_id:
            raise UnknownRing(f"{reference} is not for ring {self.shape.ring_id}")
        if not (0 <= reference.index < self.shape.slots and 0 < count <= self.shape.slot_words):
            raise OutOfBounds(f"{reference} lies outside {self.shape}")
        words = np.empty(count, np.uint32)
        size = c_size_t(words.nbytes)
        slot = self._slot(reference.index)
        current = atomics.slot_read(slot, reference.generation, words.ctypes.data, size)
        if current != reference.generation or current == 0:
            raise StaleGeneration(reference.generation, current)
        if size.value != words.nbytes:
            raise OutOfBounds(f"{reference} names a slot of {size.value // WORD_BYTES} words")
        return words
