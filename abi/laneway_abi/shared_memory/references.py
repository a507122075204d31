"""What messages carry in place of tokens and logits."""

from msgspec import Struct


class RingShape(Struct, frozen=True):
    ring_id: int
    slots: int
    slot_words: int


class TokenRef(Struct, frozen=True, array_like=True):
    ring_id: int
    index: int
    count: int
    generation: int


class RingRef(Struct, frozen=True, array_like=True):
    """One whole slot: a row of logits, or a mask."""

    ring_id: int
    index: int
    generation: int
