"""Reads and checks what a guest returns."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from laneway_abi.processes.controllers import Choice, Splice
from laneway_abi.protocol.options import Count, Heat, TokenId
from laneway_abi.shared_memory.rings import RingWriter
from laneway_engine.controllers.fault import Fault

T = TypeVar("T")


class Branch(Struct):
    splices: Annotated[list[Splice], Meta(max_length=4096)]
    sample_mask: Count | None = None
    temperature: Heat | None = None


class _Step(Struct):
    branches: list[Branch]


class _Prompt(Struct):
    prompt: list[TokenId]


_STEP, _PROMPT = msgspec.json.Decoder(_Step), msgspec.json.Decoder(_Prompt)


def _decode(result: bytes | None, decoder: msgspec.json.Decoder[T]) -> T:
    if result is None:
        raise Fault("it returned without a result")
    try:
        return decoder.decode(result)
    except (ValueError, RecursionError) as error:
        raise Fault(f"its result is not the JSON that is expected ({error})") from None


class Results:
    def __init__(self, vocabulary: int, eos_tokens: Sequence[int], masks: RingWriter) -> None:
        self._vocabulary, self._eos_tokens, self._masks = vocabulary, eos_tokens, masks

    def prompt(self, result: bytes | None) -> list[int]:
        self._check_tokens(prompt := _decode(result, _PROMPT).prompt)
        return prompt

    def branches(self, result: bytes | None) -> list[Branch]:
        return _decode(result, _STEP).branches

    def choice(self, number: int, branch: Branch, masks: Sequence[bytes]) -> Choice:
        """Puts its mask in the ring."""
        for splice in branch.splices:
            self._check_tokens(splice.when_sampled + splice.ff_tokens)
        if branch.sample_mask is None:
            if len(branch.splices) != 1 or branch.splices[0].when_sampled:
                raise Fault("a branch without a mask needs one splice, with no when_sampled")
            return Choice(number, None, False, branch.temperature, branch.splices)
        if branch.sample_mask >= len(masks):
            raise Fault(f"the sample_mask {branch.sample_mask} was not obtained in this step")
        mask = bytearray(masks[branch.sample_mask])
        spare = 8 * len(mask) - self._vocabulary
        mask[-4:] = (int.from_bytes(mask[-4:], "little") & 0xFFFFFFFF >> spare).to_bytes(
            4, "little"
        )
        if mask == bytes(len(mask)):
            raise Fault("its mask allows no token")
        eos, *others = self._eos_tokens
        allows_eos = bool(mask[eos // 8] >> eos % 8 & 1)
        for token in others if allows_eos else ():
            mask[token // 8] |= 1 << token % 8
        reference = self._masks.write_slot(bytes(mask))
        return Choice(number, reference, allows_eos, branch.temperature, branch.splices)

    def _check_tokens(self, tokens: list[int]) -> None:
        if (highest := max(tokens, default=0)) >= self._vocabulary:
            raise Fault(f"the token {highest} is outside the vocabulary of {self._vocabulary}")
