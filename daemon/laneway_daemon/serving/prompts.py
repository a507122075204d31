"""A request's prompt is put as a task for the text process, with all that its options say of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from laneway_abi.errors import InvalidRequest, Unsupported
from laneway_abi.protocol import requests as r
from laneway_abi.protocol.options import Options
from laneway_daemon.serving.admission import CONSTRAINTS, check_tokens
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.serving.presets import fill_chat, fill_options
from laneway_daemon.text import messages as tasks

_REPLY_SHARE = 8  # a prompt that is shortened leaves one part in so many of the context free
_TEMPLATE_EFFORTS = {"none": None, "minimal": "low", "xhigh": "high", "max": "high"}
_SET_BY_LANEWAY = ("messages", "tools", "add_generation_prompt", "strftime_now")


class ChatPrompt(NamedTuple):
    """These are a chat's messages, and the tokens of any earlier turns."""

    messages: list[r.Message]
    context: Sequence[int] = ()


class InfillPrompt(NamedTuple):
    """These are the texts around the place to fill in, and pieces of other files."""

    prefix: str
    suffix: str
    files: list[r.SourceFile]


AnyPrompt = r.Prompt | ChatPrompt | InfillPrompt


def prompt_of(request: r.Generate | r.Chat) -> AnyPrompt:
    """Return a request's prompt, or raise InvalidRequest if its fields do not go together."""
    if isinstance(request, r.Chat):
        return ChatPrompt(request.messages, request.context)
    if request.options.tools:
        raise InvalidRequest.of_field("tools", "a raw prompt has no template for them; use chat")
    if request.suffix is None:
        if request.files:
            raise InvalidRequest.of_field("files", "they need a suffix, which may be empty")
        return request.prompt
    if not isinstance(request.prompt, str):
        raise InvalidRequest.of_field("suffix", "it needs a prompt of text, and not of tokens")
    return InfillPrompt(request.prompt, request.suffix, request.files)


def continued_message(messages: list[r.Message], options: Options) -> r.Message | None:
    """Return the last message if the reply is to continue it, or raise if it cannot."""
    if not (options.continue_final_message and (last := messages[-1]).role == "assistant"):
        return None
    if last.tool_calls:
        raise Unsupported.of_field(
            "messages", "a last message with tool calls cannot be continued; send their results"
        )
    if last.text and (
        bound := [name for name in CONSTRAINTS if getattr(options, name) is not None]
    ):
        raise Unsupported.of_field(
            bound[0], "it binds a whole answer, so it cannot go with a last message to continue"
        )
    return last


def chat_task(prompt: ChatPrompt, options: Options, model: LoadedModel) -> tasks.EncodeChat:
    """Return the task of rendering and tokenizing a chat. The options must have a date."""
    assert options.date
    check_tokens("context", prompt.context, model)
    return tasks.EncodeChat(
        fill_chat(prompt.messages, model.preset) if not prompt.context else prompt.messages,
        model.context,
        options.date,
        _thinks(options),
        options.tools,
        _template_variables(options),
        bool(continued_message(prompt.messages, options)),
        list(prompt.context),
        _room(options, model),
    )


def infill_task(prompt: InfillPrompt, options: Options, model: LoadedModel) -> tasks.EncodeInfill:
    """Return the task of tokenizing a prompt to fill in the middle."""
    return tasks.EncodeInfill(*prompt, model.context, _room(options, model))


def _room(options: Options, model: LoadedModel) -> int | None:
    """Return the tokens to which a prompt may be shortened, or None if it may not be."""
    if not options.truncate:
        return None
    longest = fill_options(options, model.preset).max_tokens
    for_reply = min(model.context // _REPLY_SHARE, model.context if longest is None else longest)
    return min(model.context - for_reply, options.truncate_to or model.context)


def _thinks(options: Options) -> bool | None:
    """Return whether a request turns reasoning on or off, or None if the model decides."""
    if options.think is not None:
        return options.think
    if isinstance(switch := options.chat_template_kwargs.get("enable_thinking"), bool):
        return switch
    if options.reasoning_budget is not None:
        return options.reasoning_budget > 0
    return options.reasoning_effort != "none" if options.reasoning_effort else None


def _template_variables(options: Options) -> dict[str, Any]:
    """Return what a request tells the template besides the chat, or raise InvalidRequest."""
    if taken := options.chat_template_kwargs.keys() & _SET_BY_LANEWAY:
        raise InvalidRequest.of_field("chat_template_kwargs", f"it cannot set {min(taken)!r}")
    effort = _TEMPLATE_EFFORTS.get(options.reasoning_effort or "none", options.reasoning_effort)
    return ({"reasoning_effort": effort} if effort else {}) | options.chat_template_kwargs
