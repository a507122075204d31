"""Admission checks a request against its model, and settles what the request left open."""

import datetime
import math
import secrets
from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from laneway_abi.errors import ContextExceeded, InvalidRequest, Unavailable, Unsupported
from laneway_abi.model_spec import SamplingDefaults
from laneway_abi.processes.plans import LaneSettings, ReasoningLimit
from laneway_abi.protocol import options as o
from laneway_abi.protocol.requests import Resume, Ticket
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.serving.presets import fill_options
from laneway_daemon.text.messages import Encoded
from laneway_daemon.text.reasoning import Phase

DEFAULT_TEMPERATURE = 0.7  # when neither the request nor the model gives one
EFFORT_TOKENS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": 8192}
_SEED_BITS = 53  # a drawn seed survives JSON
CONSTRAINTS = ("json_schema", "regex", "grammar")
_SHORTHANDS = (
    "logit_bias",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "penalty_window",
)

T = TypeVar("T")


def check_tokens(field: str, tokens: Iterable[int], model: LoadedModel) -> None:
    """Raise InvalidRequest, naming `field`, if a token is outside the model's vocabulary."""
    if (highest := max(tokens, default=0)) >= model.vocabulary_size:
        raise InvalidRequest.of_field(
            field, f"the token {highest} is outside the vocabulary of {model.vocabulary_size}"
        )


def check_fit(what: str, count: int, model: LoadedModel) -> None:
    """Raise ContextExceeded if `count` tokens do not fit the context. `what` names them."""
    if count > model.context:
        raise ContextExceeded(
            f"{what} has {count} tokens, and the context holds {model.context}; shorten it or "
            "raise --context"
        )


def check_prompt(prompt: Encoded, model: LoadedModel) -> None:
    """Raise InvalidRequest for a prompt that is empty or has a token outside the vocabulary.

    Raise ContextExceeded for one that is longer than the context.
    """
    if not prompt.count:
        raise InvalidRequest.of_field("prompt", "it is empty; give at least one token")
    check_fit("the prompt", prompt.count, model)
    check_tokens("prompt", prompt.tokens, model)


def with_date(options: o.Options) -> o.Options:
    """Return the options with a date: the request's own, or else the daemon's local one."""
    return options if options.date else replace(options, date=datetime.date.today())


def issue_ticket(prompt: Encoded, options: o.Options, model: LoadedModel, revision: int) -> Ticket:
    """Check a prompt, and return its ticket, with a seed and a `max_tokens` that fits."""
    check_prompt(prompt, model)
    options, room = fill_options(options, model.preset), model.context - prompt.count
    return Ticket(
        model.fingerprint,
        prompt.tokens,
        prompt.characters,
        secrets.randbits(_SEED_BITS) if options.seed is None else options.seed,
        room if options.max_tokens is None else min(room, options.max_tokens),
        revision,
        options.date,
        prompt.dropped,
    )


def renew_ticket(resume: Resume, model: LoadedModel) -> Ticket:
    """Check that an interrupted stream can resume on this model, and return its ticket.

    Raise Unavailable if the fingerprint has changed, and InvalidRequest or ContextExceeded if the
    tokens are invalid or too many. `max_tokens` is lowered if the context is now too short for it.
    """
    ticket = resume.ticket
    if ticket.fingerprint != model.fingerprint:
        raise Unavailable(
            "the daemon came back with another fingerprint (model, weights, kernels or build), "
            "so this reply cannot go on as it began; send the request again"
        )
    check_prompt(Encoded(ticket.prompt, len(ticket.prompt), 0), model)
    check_fit("the resumed request, with its reply,", len(ticket.prompt) + len(resume.reply), model)
    check_tokens("resume.reply", resume.reply, model)
    if len(resume.reply) > ticket.max_tokens:
        raise InvalidRequest.of_field("resume.reply", "it is longer than the ticket's max_tokens")
    return replace(ticket, max_tokens=min(ticket.max_tokens, model.context - len(ticket.prompt)))


def needs_grammar(options: o.Options, model: LoadedModel) -> bool:
    """Return whether the options have `json_schema`, `regex`, `grammar` or tools.

    Raise InvalidRequest if those options contradict each other, `tool_choice` or `ignore_eos`, and
    Unsupported if the model has no end-of-sequence token to end a grammar with.
    """
    given = [name for name in CONSTRAINTS if getattr(options, name) is not None]
    names, choice = [tool.function.name for tool in options.tools], options.tool_choice
    if len(given) > 1:
        raise InvalidRequest.of_field(given[1], f"give it or {given[0]}, not both")
    if len(set(names)) < len(names):
        raise InvalidRequest.of_field("tools", "two of them have the same name")
    if isinstance(choice, o.Tool) and choice.function.name not in names:
        raise InvalidRequest.of_field(
            "tool_choice", f"{choice.function.name!r} is not among the tools"
        )
    if choice == "required" and not names:
        raise InvalidRequest.of_field("tool_choice", "a call is required, and there are no tools")
    if not (given or names):
        return False
    if options.ignore_eos:
        raise InvalidRequest.of_field(
            "ignore_eos", "a reply with a grammar or tools must be able to end"
        )
    if not model.eos_tokens:
        raise Unsupported("this model has no end-of-turn token, so a grammar could never end")
    return True


def lane_settings(
    ticket: Ticket, options: o.Options, model: LoadedModel, grammar: str | None
) -> LaneSettings:
    """Return the `LaneSettings` for a reply: its length, seed, sampler, stop tokens and grammar.

    Raise InvalidRequest if `stop_tokens` or a logit bias has a token outside the vocabulary, or if
    the sampling options conflict.
    """
    chain = _sampler_chain(fill_options(options, model.preset), model.sampling)
    check_tokens("stop_tokens", options.stop_tokens, model)
    for stage in chain:
        if isinstance(stage, o.LogitBias):
            check_tokens("logit_bias", stage.bias, model)
    if banned := dict.fromkeys(model.suppressed_tokens, -math.inf):
        chain = [o.LogitBias(banned), *chain]  # first, before any stage can narrow the choice
    return LaneSettings(
        prompt_tokens=len(ticket.prompt),
        max_tokens=ticket.max_tokens,
        chain=chain,
        seed=ticket.seed,
        branch=options.branch,
        eos_tokens=[] if options.ignore_eos else model.eos_tokens,
        stop_tokens=options.stop_tokens,
        logprobs=options.logprobs,
        grammar=grammar,
        bounds_numbers=options.regex is None and options.grammar is None,
    )


def reasoning_limit(
    ticket: Ticket, options: o.Options, model: LoadedModel, phase: Phase, grammar: str | None
) -> ReasoningLimit | None:
    """Return the limit on the reasoning of a reply that starts in `phase`, if it has one.

    An effort also leaves a quarter of the reply's tokens for the answer.
    """
    budget, info = options.reasoning_budget, model.text_info
    if budget is None and options.reasoning_effort in EFFORT_TOKENS:
        budget = min(EFFORT_TOKENS[options.reasoning_effort], ticket.max_tokens * 3 // 4)
    if budget is None or phase == Phase.ANSWER or not info.reasoning_tags:
        return None
    opening, closing = info.reasoning_tags
    forced = info.closing_tokens + ([] if grammar else info.final_tokens)  # or a call may follow
    check_tokens("reasoning_budget", forced, model)
    return ReasoningLimit(budget, opening * (phase == Phase.UNDECIDED), closing, forced)


def _sampler_chain(asked: o.Options, usual: SamplingDefaults) -> list[o.Stage]:
    """Return the request's `samplers`, or else stages made from options such as `temperature`.

    Those options give one fixed order, without the stages that would do nothing, and `usual` has
    the model's defaults for them. Raise InvalidRequest if a request uses both ways.
    """
    if asked.samplers is not None:
        if both := [name for name in _SHORTHANDS if getattr(asked, name) is not None]:
            raise InvalidRequest.of_field(
                "samplers", f"it replaces {both[0]}; give one or the other"
            )
        return asked.samplers

    def first_given(*values: T | None) -> T:
        return next(value for value in values if value is not None)

    greedy = 0.0 if usual.do_sample is False else None
    window = first_given(asked.penalty_window, usual.penalty_window, 0)
    repetition = first_given(asked.repetition_penalty, usual.repetition_penalty, 1.0)
    stages: list[o.Stage] = [
        o.LogitBias(asked.logit_bias or {}),
        *[o.RepetitionPenalty(repetition, window)] * (repetition != 1),
        *([o.PresencePenalty(asked.presence_penalty, window)] if asked.presence_penalty else []),
        *([o.FrequencyPenalty(asked.frequency_penalty, window)] if asked.frequency_penalty else []),
        o.Temperature(
            first_given(asked.temperature, greedy, usual.temperature, DEFAULT_TEMPERATURE)
        ),
        o.TopK(first_given(asked.top_k, usual.top_k, 0)),
        o.TypicalP(first_given(asked.typical_p, usual.typical_p, 1.0)),
        o.TopP(first_given(asked.top_p, usual.top_p, 1.0)),
        o.MinP(first_given(asked.min_p, usual.min_p, 0.0)),
    ]
    return [stage for stage in stages if stage not in _NEUTRAL_STAGES]


_NEUTRAL_STAGES = (
    o.LogitBias({}),
    o.TypicalP(1.0),
    o.Temperature(1.0),
    o.TopK(0),
    o.TopP(1.0),
    o.MinP(0.0),
)
