"""An allocator gives out the numbered slots of one pool of memory, and counts their owners."""

from collections import Counter
from collections.abc import Iterable


class PoolExhausted(Exception):
    """`Slots` raises this when a sequence needs a KV page or a state, and none is free.

    The daemon counts both before it sends a plan, so this means that its count is wrong.
    """


class Slots:
    """This tracks which of `capacity` slots are in use. It holds no memory itself.

    Linux provides a slot's memory when it is first written, so written slots are reused first.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._owners: list[int] = []  # for each slot given out so far
        self._free: list[int] = []
        self._discarded: list[int] = []  # free too, and without memory

    @property
    def resident(self) -> int:
        """Return the number of slots that have memory."""
        return len(self._owners) - len(self._discarded)

    @property
    def used(self) -> int:
        """Return the number of slots that have an owner."""
        return self.resident - len(self._free)

    def allocate(self) -> int:
        """Return a free slot, with one owner. Raise PoolExhausted if there is none."""
        if not (free := self._free or self._discarded):
            if len(self._owners) == self._capacity:
                raise PoolExhausted(f"all {self._capacity} slots of a pool are in use")
            free = [len(self._owners)]
            self._owners.append(0)
        slot = free.pop()
        self._owners[slot] = 1
        return slot

    def share(self, slot: int) -> None:
        """Add one owner to a slot."""
        self._owners[slot] += 1

    def is_shared(self, slot: int) -> bool:
        """Return whether a slot has several owners."""
        return self._owners[slot] > 1

    def release(self, slot: int) -> None:
        """Remove one owner from a slot, and free the slot if that was its last."""
        self._owners[slot] -= 1
        if not self._owners[slot]:
            self._free.append(slot)

    def discard_free(self) -> list[int]:
        """Return the free slots that have memory, for the caller to give that back."""
        free, self._free = self._free, []
        self._discarded += free
        return free

    def audit(self, held: Iterable[int]) -> None:
        """Raise AssertionError unless each slot's owners are as many as its mentions in `held`."""
        counts = Counter(held)
        if counts != {slot: owners for slot, owners in enumerate(self._owners) if owners}:
            raise AssertionError("the slots' owner counts differ from the sequences' tables")
        if sorted([*self._free, *self._discarded, *counts]) != list(range(len(self._owners))):
            raise AssertionError("a slot is lost, or both free and in use")
