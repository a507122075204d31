"""Messages carry these references to a ring's slots, in place of tokens, logits and masks."""

from msgspec import Struct


class RingShape(Struct, frozen=True):
    """This record gives a ring's id, its number of slots, and each slot's size in 32-bit words.

    The writer and the reader each need it, with the shared memory, to find the slots.
    """

    ring_id: int
    slots: int
    slot_words: int


class TokenRef(Struct, frozen=True, array_like=True):
    """This reference points at `count` tokens in slot `index` of a ring, for a message to carry.

    `RingWriter.write_tokens` makes it, and `RingReader.read_tokens` follows it. `generation` is the
    number of the write, by which a reader can tell that the slot was reused.
    """

    ring_id: int
    index: int
    count: int
    generation: int


class RingRef(Struct, frozen=True, array_like=True):
    """This reference points at a whole slot of a ring, with one token's logits or a token mask.

    `RingWriter` makes it, a message carries it, and `RingReader` follows it. `generation` is the
    number of the write, by which a reader can tell that the slot was reused.
    """

    ring_id: int
    index: int
    generation: int
