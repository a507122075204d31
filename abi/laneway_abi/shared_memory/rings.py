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
    """This is the base class of the errors for a bad `TokenRef`, `RingRef` or size of a ring."""


class UnknownRing(RingError):
    """A `RingReader` was given a reference with the id of another ring."""


class OutOfBounds(RingError):
    """A reference or a write does not match the ring's slots, or a ring does not fit its memory."""


class StaleGeneration(RingError):
    """The slot that a reference points at has been overwritten since, or was never written."""

    def __init__(self, reference: int, current: int) -> None:
        super().__init__(f"the reference has generation {reference}, and its slot has {current}")
        self.reference = reference
        self.current = current


class RingFull(Exception):
    """A `RingWriter` has too few free slots for a write, until more are released."""


def new_shape(slots: int, slot_words: int) -> RingShape:
    """Return a `RingShape` with these sizes and a new random id.

    The id is random so that no reference from an earlier worker or daemon can pass for its own.
    """
    return RingShape(secrets.randbits(63), slots, slot_words)


def _slot_bytes(shape: RingShape) -> int:
    """Return a slot's size in bytes: a 64-byte header, and its data padded to a multiple of 64."""
    return _CACHE_LINE_BYTES * (1 - (-shape.slot_words * WORD_BYTES // _CACHE_LINE_BYTES))


def ring_bytes(shape: RingShape) -> int:
    """Return how many bytes of memory a ring of this shape needs."""
    return shape.slots * _slot_bytes(shape)


class _Ring:
    """This base of `RingWriter` and `RingReader` finds the address of each slot of a ring.

    It raises `OutOfBounds` if the memory is too small for the ring's shape.
    """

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
    """A ring's only writer copies tokens, logits or masks into the slots, in circular order.

    Each write returns references to send to the reader. A slot is reused only after `release`.
    """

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
        """Let every slot be overwritten but the `keep` that were written last.

        Call this once the reader has finished with the older slots.
        """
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
        """Write one token's logits to the next slot with `write_slot`, and return a reference."""
        return self.write_slot(row.tobytes())

    def write_slot(self, data: bytes) -> RingRef:
        """Write bytes to the next slot, and return a reference to it.

        It raises `OutOfBounds` unless they fill the slot exactly, and `RingFull` if none is free.
        """
        if len(data) != self.shape.slot_words * WORD_BYTES:
            raise OutOfBounds(f"a row of {len(data)} bytes does not fill a slot of {self.shape}")
        self._require_free_slots(1)
        return RingRef(self.shape.ring_id, self._write_next_slot(data), self._generation)

    def _require_free_slots(self, slots: int) -> None:
        """Raise `RingFull` unless this many slots are free."""
        if slots > self.free_slots:
            raise RingFull(f"{slots} slots are needed and {self.free_slots} are free")

    def _write_next_slot(self, data: bytes) -> int:
        """Write to the next slot, stamp it with the write's number, and return its index."""
        index = self._generation % self.shape.slots
        self._generation += 1
        self._unreleased_slots += 1
        atomics.slot_write(self._slot_address(index), self._generation, data, len(data))
        return index


class RingReader(_Ring):
    """A ring's reader copies tokens, logits or masks out of the slots that references point at.

    It raises `RingError` for a reference to another ring, out of bounds, or to a reused slot.
    """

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
        """Return a copy of the referenced slot's `count` 32-bit words, or raise `RingError`."""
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
