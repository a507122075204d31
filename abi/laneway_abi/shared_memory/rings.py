"""A ring is fixed-size slots that one process writes and another reads by reference.

A ring has one writer. It fills the slots in turn, and reuses only those that were released. Each
write has a number, its generation, which a reader checks against its reference. That check is a
guard against a mistake in the releasing, and no substitute for it.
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
_CACHE_LINE_BYTES = 64  # a slot is a header line and then whole lines of data


class RingError(Exception):
    """A reference does not lead to its data."""


class UnknownRing(RingError):
    """A reference names another ring than the one that it was read from."""


class OutOfBounds(RingError):
    """A reference, a row or a ring does not fit the slot or the memory that it is meant for."""


class StaleGeneration(RingError):
    """A reference's slot holds another write than the one that it names, or none."""

    def __init__(self, reference: int, current: int) -> None:
        super().__init__(f"the reference has generation {reference}, and its slot has {current}")
        self.reference = reference
        self.current = current


class RingFull(Exception):
    """A write would reuse a slot that was not released."""


def new_shape(slots: int, slot_words: int) -> RingShape:
    """Return the shape of a new ring.

    Its id is random, so that no reference from an earlier worker or daemon can pass for its own.
    """
    return RingShape(secrets.randbits(63), slots, slot_words)


def _slot_bytes(shape: RingShape) -> int:
    """Return the size of a slot: a cache line of header, and its data rounded up to whole lines."""
    return _CACHE_LINE_BYTES * (1 - (-shape.slot_words * WORD_BYTES // _CACHE_LINE_BYTES))


def ring_bytes(shape: RingShape) -> int:
    """Return the size of the region that a ring of this shape needs."""
    return shape.slots * _slot_bytes(shape)


class _Ring:
    """A ring's writer and its reader share this base, which finds the slots in a region."""

    def __init__(self, shape: RingShape, region: Region) -> None:
        if region.size < ring_bytes(shape):
            raise OutOfBounds(f"{shape} does not fit in {region.size} bytes")
        self.shape = shape
        self._region = region
        self._stride = _slot_bytes(shape)

    def _slot_address(self, index: int) -> int:
        """Return the address of the slot with this index."""
        return self._region.address + index * self._stride


class RingWriter(_Ring):
    """A ring's writer fills its slots in turn, and returns a reference to each."""

    def __init__(self, shape: RingShape, region: Region) -> None:
        super().__init__(shape, region)
        if not region.writable:
            raise PermissionError("the ring's memory is read-only")
        self._generation = 0
        self._unreleased_slots = 0

    @property
    def free_slots(self) -> int:
        """Return the number of slots that can be written before any more are released."""
        return self.shape.slots - self._unreleased_slots

    def release(self, keep: int = 0) -> None:
        """Free every slot but the newest `keep`. Readers finish with slots in order."""
        self._unreleased_slots = min(self._unreleased_slots, keep)

    def write_tokens(self, tokens: list[int]) -> list[TokenRef]:
        """Write tokens to as many slots as they need, and return a reference to each slot.

        If too few slots are free, it raises `RingFull` and writes nothing.
        """
        size = self.shape.slot_words
        self._require_free_slots(-(-len(tokens) // size))
        references = []
        for start in range(0, len(tokens), size):
            piece = array("I", tokens[start : start + size])
            index = self._write_next_slot(piece.tobytes())
            references.append(TokenRef(self.shape.ring_id, index, len(piece), self._generation))
        return references

    def write_row(self, row: NDArray[np.float32]) -> RingRef:
        """Write a row of logits to one slot, which it must fill, and return its reference."""
        return self.write_slot(row.tobytes())

    def write_slot(self, data: bytes) -> RingRef:
        """Write bytes to one slot, which they must fill, and return its reference."""
        if len(data) != self.shape.slot_words * WORD_BYTES:
            raise OutOfBounds(f"a row of {len(data)} bytes does not fill a slot of {self.shape}")
        self._require_free_slots(1)
        return RingRef(self.shape.ring_id, self._write_next_slot(data), self._generation)

    def _require_free_slots(self, slots: int) -> None:
        """Raise `RingFull` unless this many slots are free."""
        if slots > self.free_slots:
            raise RingFull(f"{slots} slots are needed and {self.free_slots} are free")

    def _write_next_slot(self, data: bytes) -> int:
        """Write to the next slot under a new generation, and return the slot's index."""
        index = self._generation % self.shape.slots
        self._generation += 1
        self._unreleased_slots += 1
        atomics.slot_write(self._slot_address(index), self._generation, data, len(data))
        return index


class RingReader(_Ring):
    """A ring's reader copies out what references name, and raises `RingError` for a bad one."""

    def read_tokens(self, references: Iterable[TokenRef]) -> list[int]:
        """Return the tokens of all the references, joined in order."""
        return [
            word
            for reference in references
            for word in self._read_words(reference, reference.count)
        ]

    def read_rows(self, references: Iterable[RingRef]) -> NDArray[np.float32]:
        """Return a copy of the referenced slots as float32, of shape (references, slot_words)."""
        width = self.shape.slot_words
        rows = bytearray().join(self._read_words(reference, width) for reference in references)
        return np.frombuffer(rows, np.float32).reshape(-1, width)

    def read_slot(self, reference: RingRef) -> bytes:
        """Return a copy of one whole slot's bytes."""
        return self._read_words(reference, self.shape.slot_words).tobytes()

    def _read_words(self, reference: TokenRef | RingRef, count: int) -> "array[int]":
        """Copy a slot's `count` words, and check the reference's ring, bounds and generation."""
        if reference.ring_id != self.shape.ring_id:
            raise UnknownRing(f"{reference} is not for ring {self.shape.ring_id}")
        if not (0 <= reference.index < self.shape.slots and 0 < count <= self.shape.slot_words):
            raise OutOfBounds(f"{reference} lies outside {self.shape}")
        words, size = array("I", [0]) * count, c_size_t(count * WORD_BYTES)
        slot = self._slot_address(reference.index)
        current = atomics.slot_read(slot, reference.generation, words.buffer_info()[0], size)
        if current != reference.generation or current == 0:
            raise StaleGeneration(reference.generation, current)
        if size.value != count * WORD_BYTES:
            raise OutOfBounds(f"{reference} names a slot of {size.value // WORD_BYTES} words")
        return words
