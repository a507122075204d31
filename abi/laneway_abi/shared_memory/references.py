"""Messages carry these references to a ring's slots, in place of tokens, logits and masks."""

from msgspec import Struct


class RingShape(Struct, frozen=True):
    """A ring's shape is its id, its number of slots, and the 32-bit words that each slot holds."""

    ring_id: int
    slots: int
    slot_words: int


class TokenRef(Struct, frozen=True, array_like=True):
    """A token reference names the `count` tokens that one write put in slot `index` of a ring.

    `generation` is the number of that write, by which a reader can tell that the slot was reused.
    """

    ring_id: int
    index: int
    count: int
    generation: int


class RingRef(Struct, frozen=True, array_like=True):
    """A ring reference names one whole slot, which holds a row of logits or a mask.

    `generation` is the number of the write, by which a reader can tell that the slot was reused.
    """

    ring_id: int
    index: int
    generation: int
