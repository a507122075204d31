"""The JSON that a guest returns is decoded and checked here."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from laneway_abi.processes.controllers import Choice, Splice
from laneway_abi.protocol.options import Count, TemperatureValue, TokenId
from laneway_abi.shared_memory.rings import RingWriter
from laneway_engine.controllers.fault import ControllerFault

T = TypeVar("T")


class BranchResult(Struct):
    """This is how a controller's `aici_mid_process` wants one branch of the reply to go on.

    `sample_mask` is the index of a mask to draw under, or None for no draw. Each of `splices` takes
    back tokens and appends forced ones. `ResultReader` decodes it from JSON.
    """

    splices: Annotated[list[Splice], Meta(max_length=4096)]
    sample_mask: Count | None = None
    temperature: TemperatureValue | None = None


class _StepResult(Struct):
    """This is the JSON result of a controller's `aici_mid_process`: the branches that go on.

    An empty list ends that instance of the controller, and more than one branch forks it.
    """

    branches: list[BranchResult]


class _PromptResult(Struct):
    """This is the JSON result of a controller's `aici_init_prompt`: the prompt tokens to use."""

    prompt: list[TokenId]


_STEP, _PROMPT = msgspec.json.Decoder(_StepResult), msgspec.json.Decoder(_PromptResult)


def _decode(result: bytes | None, decoder: msgspec.json.Decoder[T]) -> T:
    """Decode a controller's JSON result, or raise ControllerFault if it is None or malformed."""
    if result is None:
        raise ControllerFault("it returned without a result")
    try:
        return decoder.decode(result)
    except (ValueError, RecursionError) as error:
        raise ControllerFault(f"its result is not the JSON that is expected ({error})") from None


class ResultReader:
    """This decodes and checks a controller's JSON results for `GuestRunner`.

    It also writes the controller's token masks to the ring from which the worker reads them.
    """

    def __init__(self, vocabulary: int, eos_tokens: Sequence[int], masks: RingWriter) -> None:
        self._vocabulary, self._eos_tokens, self._masks = vocabulary, eos_tokens, masks

    def read_prompt(self, result: bytes | None) -> list[int]:
        """Return the prompt tokens in `aici_init_prompt`'s result, or raise ControllerFault."""
        self._check_tokens(prompt := _decode(result, _PROMPT).prompt)
        return prompt

    def read_branches(self, result: bytes | None) -> list[BranchResult]:
        """Return the branches in `aici_mid_process`'s result, or raise ControllerFault."""
        return _decode(result, _STEP).branches

    def make_choice(self, number: int, branch: BranchResult, masks: Sequence[bytes]) -> Choice:
        """Check what a controller asks for branch `number`, and return the daemon's `Choice`.

        Any mask is written to the ring. One that allows the first of `eos_tokens` is widened to
        allow them all. Raise ControllerFault for an invalid mask, splice or token.
        """
        for splice in branch.splices:
            self._check_tokens(splice.when_sampled + splice.ff_tokens)
        if branch.sample_mask is None:
            if len(branch.splices) != 1 or branch.splices[0].when_sampled:
                raise ControllerFault(
                    "a branch without a mask needs one splice, with no when_sampled"
                )
            return Choice(number, None, False, branch.temperature, branch.splices)
        if branch.sample_mask >= len(masks):
            raise ControllerFault(
                f"the sample_mask {branch.sample_mask} was not obtained in this step"
            )
        mask = bytearray(masks[branch.sample_mask])
        spare = 8 * len(mask) - self._vocabulary
        mask[-4:] = (int.from_bytes(mask[-4:], "little") & 0xFFFFFFFF >> spare).to_bytes(
            4, "little"
        )
        if mask == bytes(len(mask)):
            raise ControllerFault("its mask allows no token")
        eos, *others = self._eos_tokens
        allows_eos = bool(mask[eos // 8] >> eos % 8 & 1)
        for token in others if allows_eos else ():
            mask[token // 8] |= 1 << token % 8
        reference = self._masks.write_slot(bytes(mask))
        return Choice(number, reference, allows_eos, branch.temperature, branch.splices)

    def _check_tokens(self, tokens: list[int]) -> None:
        """Raise ControllerFault if any token is outside the vocabulary."""
        if (highest := max(tokens, default=0)) >= self._vocabulary:
            raise ControllerFault(
                f"the token {highest} is outside the vocabulary of {self._vocabulary}"
            )
