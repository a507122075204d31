"""Options are a request's settings. The client and the daemon check them by the same types."""

import datetime
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

import msgpack
import msgspec
from msgspec import Meta, Struct

from laneway_abi.errors import InvalidRequest, Unsupported

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_STAGES = 16
MAX_TOOLS = 512
MAX_SCHEMA_NESTING = 64

Priority = Literal["interactive", "normal", "background"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)  # the highest first
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
TemperatureValue = Annotated[float, Meta(ge=0, le=100)]
RepetitionFactor = Annotated[float, Meta(ge=0.01, le=100)]
Penalty = Annotated[float, Meta(ge=-100, le=100)]
Biases = dict[TokenId, Annotated[float, Meta(le=1e9)]]
KeepAlive = Annotated[float, Meta(ge=-1, le=1e9)]  # idle seconds before an unload; -1 for never
ToolName = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}\Z")]
ControllerId = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]  # the module's SHA-256
StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class _Stage(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="type"):
    """This is the base of the sampler stages, such as `TopK`, that change logits before a draw."""


class Temperature(_Stage, frozen=True, tag="temperature"):
    """This sampler stage divides the logits by `t`. At 0, it keeps only the likeliest token."""

    t: TemperatureValue


class TopK(_Stage, frozen=True, tag="top_k"):
    """This sampler stage keeps the `k` likeliest tokens. At 0, it keeps them all."""

    k: Count


class TopP(_Stage, frozen=True, tag="top_p"):
    """This sampler stage keeps the fewest likeliest tokens whose probabilities add up to `p`."""

    p: Fraction


class MinP(_Stage, frozen=True, tag="min_p"):
    """This sampler stage keeps the tokens at least `p` times as likely as the likeliest."""

    p: Fraction


class TypicalP(_Stage, frozen=True, tag="typical_p"):
    """This sampler stage keeps the tokens of the most typical surprise that add up to `p`."""

    p: Fraction


class LogitBias(_Stage, frozen=True, tag="logit_bias"):
    """This sampler stage adds an amount to the logit of each token id in `bias`."""

    bias: Biases


class RepetitionPenalty(_Stage, frozen=True, tag="repetition_penalty"):
    """This sampler stage scales down the logit of each token that is in the prompt or the reply."""

    penalty: RepetitionFactor
    window: Count = 0  # if not 0, this many last tokens count, of the prompt and reply alike


class PresencePenalty(_Stage, frozen=True, tag="presence_penalty"):
    """This sampler stage subtracts `penalty` from the logit of each token that is in the reply."""

    penalty: Penalty
    window: Count = 0


class FrequencyPenalty(_Stage, frozen=True, tag="frequency_penalty"):
    """This sampler stage subtracts `penalty` from a token's logit for each use in the reply."""

    penalty: Penalty
    window: Count = 0


Stage = (
    Temperature
    | TopK
    | TopP
    | MinP
    | TypicalP
    | LogitBias
    | RepetitionPenalty
    | PresencePenalty
    | FrequencyPenalty
)


class FunctionSpec(Struct, frozen=True, omit_defaults=True):
    """This part of a `Tool` gives the model its name, description and schema of arguments."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON Schema of an object
    strict: bool | None = None
    input_grammar: str | None = None  # in Lark, for the text of its only parameter, `input`


class Tool(Struct, frozen=True, kw_only=True):
    """This entry of the option `tools` offers the model a function to call, in OpenAI's shape."""

    type: Literal["function"] = "function"
    function: FunctionSpec


class Options(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """This record holds a request's settings, such as its model, sampling, stops and tools.

    The client and the daemon both check values against its types. A field that is None is left to
    the model's or the daemon's default.
    """

    model: str | None = None
    max_tokens: Count | None = None
    temperature: TemperatureValue | None = None
    top_k: Count | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    logit_bias: Biases | None = None
    repetition_penalty: RepetitionFactor | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    samplers: Annotated[list[Stage], Meta(max_length=MAX_STAGES)] | None = None
    seed: Count | None = None
    branch: Count = 0  # another reply from the same seed
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] = []
    stop_tokens: Annotated[list[TokenId], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    priority: Priority = "normal"
    buffer_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] = 1
    logits: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    prompt_logprobs: bool = False
    think: bool | None = None
    json_schema: dict[str, Any] | None = None  # {} is any JSON
    regex: str | None = None
    grammar: str | None = None  # Lark or GBNF
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"  # a Tool is only a name here
    parallel_tool_calls: bool = True
    controller: ControllerId | None = None
    controller_arg: Any = None
    date: datetime.date | None = None  # all that a chat template sees of the clock
    keep_alive: KeepAlive | None = None
    typical_p: Fraction | None = None
    penalty_window: Count | None = None
    reasoning_budget: Count | None = None  # tokens, after which the model is made to answer
    reasoning_effort: Annotated[str, Meta(max_length=64)] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False  # if it is the assistant's
    truncate: bool = False  # a chat's oldest turns, or the first `files`, are dropped to fit
    truncate_to: Annotated[int, Meta(ge=1)] | None = None  # tokens, if fewer than the context

    @property
    def stop_strings(self) -> list[str]:
        """Return `stop` as a list, even if it was given as one string."""
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def __post_init__(self) -> None:
        """Raise `ValueError` if a schema or `controller_arg` nests past `MAX_SCHEMA_NESTING`."""
        schemas: list[Any] = [self.json_schema, *(tool.function.parameters for tool in self.tools)]
        schemas += [[self.controller_arg], self.chat_template_kwargs]
        for _ in range(MAX_SCHEMA_NESTING):
            schemas = [
                inner
                for outer in schemas
                if outer
                for inner in (outer.values() if isinstance(outer, dict) else outer)
                if isinstance(inner, dict | list)
            ]
            if not schemas:
                return
        raise ValueError(
            f"a schema or argument nests deeper than the limit of {MAX_SCHEMA_NESTING}"
        )


_UNKNOWN_OPTION = re.compile(r"Object contains unknown field `(.*)` - at `\$\.options`", re.DOTALL)


def validate(fields: object, kind: Any) -> Any:
    """Check a request's decoded fields, and return them converted to the type `kind`.

    It raises `Unsupported` for an unknown option, and `InvalidRequest` for any other fault. The
    error names the bad field, if one is to blame.
    """
    try:
        return msgspec.convert(fields, kind, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        if unknown := _UNKNOWN_OPTION.fullmatch(str(error)):
            raise unsupported_option(unknown[1], Options.__struct_fields__) from None
        problem, _, field = str(error).replace("$.options.", "$.").rpartition(" - at `$.")
        if not problem:  # msgspec gives no path for a fault of the whole request
            raise InvalidRequest(field[:300]) from None
        raise InvalidRequest.of_field(field.rstrip("`"), problem[:300]) from None


def unsupported_option(name: str, known: Iterable[str]) -> Unsupported:
    """Return an `Unsupported` error for an unknown option, suggesting any similar `known` name."""
    near = difflib.get_close_matches(name[:80], known, 1, cutoff=0.75)
    advice = f"did you mean {near[0]!r}?" if near else "leave it out"
    return Unsupported(f"the option {name[:80]!r} is not supported; {advice}", field=name[:80])


def to_sendable(name: str, value: object) -> Any:
    """Return a field's value as built-in types, or raise `InvalidRequest` if it cannot be sent.

    The value is packed as msgpack here on trial, while an error can still give the field's `name`.
    """
    try:
        builtin = msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=_to_list_or_dict)
        msgpack.packb(builtin)
    except UnicodeEncodeError:
        raise InvalidRequest.of_field(
            name, "it holds a lone surrogate, which is not valid text"
        ) from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest.of_field(name, str(error)) from None
    return builtin


def _to_list_or_dict(value: Any) -> Any:
    """Turn an array, mapping or sequence that msgspec does not know into a list or a dict."""
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent")
