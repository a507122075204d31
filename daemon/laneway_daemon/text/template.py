"""A model's chat template is untrusted, so it is rendered in a sandbox, as transformers does."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import TemplateSyntaxError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from laneway_abi.errors import InvalidRequest, Unsupported
from laneway_daemon.text.past_reasoning import PLACEMENTS, Placement, with_reasoning_as_text
from laneway_daemon.text.tool_forms import FORMS, ToolForm

SAMPLE_DATE = datetime.date(2025, 1, 1)  # for a chat that no request sent
_THINK_VARIABLES = ("enable_thinking", "thinking")
_SAMPLE_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "integer", "description": "X"}},
}
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "Probes.", "parameters": _SAMPLE_PARAMETERS},
}
_SAMPLE_CALL = {
    "id": "probe1234",
    "type": "function",
    "function": {"name": "probe", "arguments": {"x": 1}},
}
_SECOND_CALL = _SAMPLE_CALL | {"function": {"name": "reprobe", "arguments": {"x": 1}}}
_SAMPLE_TOOL_CHAT: list[dict[str, Any]] = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL]},
    {"role": "tool", "content": "Done", "tool_call_id": "probe1234"},
]
_SAMPLE_MESSAGES: dict[str, dict[str, Any]] = {
    "S": {"role": "system"},
    "U": {"role": "user"},
    "A": {"role": "assistant"},
    "E": {"role": "assistant", "content": ""},
    "C": _SAMPLE_TOOL_CHAT[1],
    "B": {"role": "assistant", "tool_calls": [_SAMPLE_CALL]},
    "P": {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL, _SECOND_CALL]},
    "T": {"role": "tool", "tool_call_id": "probe1234"},
}
_ENDING_CHARACTERS = 8  # few enough to lie within what a template writes to ask for a reply


def _sample_chat(shape: str) -> list[dict[str, Any]]:
    """Build a chat for probing a template, with a `_SAMPLE_MESSAGES` entry for each letter.

    Its texts are numbered from the end, so all such chats end alike.
    """
    return [
        {"content": f"Sample{len(shape) - index}"} | _SAMPLE_MESSAGES[letter]
        for index, letter in enumerate(shape)
    ]


def _refuse_chat(reason: str) -> NoReturn:
    """Raise InvalidRequest with a chat template's reason. Templates call it `raise_exception`."""
    raise InvalidRequest.of_field("messages", f"the model's chat template refused them: {reason}")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Write JSON for a template's filter `tojson`, as transformers does.

    Jinja's own filter sorts keys and escapes for HTML, which no model was trained on.
    """
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _GenerationTag(Extension):
    """This Jinja extension renders the body of {% generation %}, a tag meant for training."""

    tags = {"generation"}  # noqa: RUF012  (as Jinja declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        """Parse the tag up to its end, and return its body as ordinary template code."""
        line = next(parser.stream).lineno
        return nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line
        )


@functools.cache
def _compile_template(source: str) -> Template:
    """Compile a template's source in a sandbox that has transformers' settings and helpers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source, {"raise_exception": _refuse_chat})


def check_template(source: str) -> None:
    """Raise ValueError unless an operator's template is valid Jinja that writes a chat."""
    try:
        _compile_template(source)
    except (TemplateSyntaxError, RecursionError) as error:
        raise ValueError(f"it is not valid Jinja ({error})") from None
    if "messages" not in source:
        raise ValueError("it never uses `messages`")


def _find_tool_form(text: str) -> ToolForm | None:
    """Return the `ToolForm` in which a rendered prompt writes `_SAMPLE_CALL`, or else None."""
    return next((form for form in FORMS if form.write([_SAMPLE_CALL]) in text), None)


class ChatTemplate:
    """This renders a model's Jinja chat template into a prompt, in a sandbox, for `Codec`.

    It also renders sample chats, to find which orders of roles and which tool call syntax the
    template supports.
    """

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._special_tokens = special_tokens
        self._shows = functools.cache(self._shows_sample)
        self.written_form = functools.cache(self._find_written_form)

    @functools.cached_property
    def tool_form(self) -> ToolForm | None:
        """Return the template's tool call syntax, or None if it is unknown or tools are not shown.

        It is found by rendering a sample tool call, since many templates that use the same tags
        differ inside them. A template that writes no calls is known by how it offers tools.
        """
        text = self._try_render(_SAMPLE_TOOL_CHAT, [_SAMPLE_TOOL])
        asked = self._try_render(_SAMPLE_TOOL_CHAT[:1], [_SAMPLE_TOOL])  # some show tools only here
        if "Probes." not in text + asked:
            return None
        signed = (form for form in FORMS if form.sign and form.sign in asked)
        return _find_tool_form(text) or next(signed, None)

    def form_for(self, *, with_tools: bool) -> ToolForm | None:
        """Return the form of the calls in a chat that offers tools, or in one that offers none."""
        if with_tools:
            return self.tool_form
        return self.written_form(False) or (None if self.written_form(True) else self.tool_form)

    def _find_written_form(self, with_tools: bool) -> ToolForm | None:
        """Return the form in which the template itself writes earlier calls, or None.

        A model may leave that to its separate `tool_use` template, which needs tools on offer.
        """
        return _find_tool_form(self._try_render(_SAMPLE_TOOL_CHAT, [_SAMPLE_TOOL] * with_tools))

    def _takes_function(self, function: Mapping[str, Any]) -> bool:
        """Return whether the template can render a tool with this definition."""
        return bool(
            self._try_render(_SAMPLE_TOOL_CHAT[:1], [_SAMPLE_TOOL | {"function": function}])
        )

    @functools.cached_property
    def takes_bare_tools(self) -> bool:
        """Return whether the template can render a tool that has only a name."""
        return self._takes_function({"name": "probe"})

    @functools.cached_property
    def takes_any_default(self) -> bool:
        """Return whether the template can render a choice whose default is not a string."""
        choice = {"type": "integer", "description": "X", "enum": [1], "default": 1}
        parameters = {"type": "object", "properties": {"x": choice}}
        return self._takes_function({"name": "probe", "description": "", "parameters": parameters})

    @functools.cached_property
    def place_reasoning(self) -> Placement:
        """Return the function that puts a message's reasoning where this template looks for it."""
        question, call, result = _SAMPLE_TOOL_CHAT
        reply = call | {"content": "Remark", "reasoning_content": "Musing"}
        for place in PLACEMENTS:
            prompt = self._try_render([question, place(reply), result])
            if re.search("(?<!['\"])Musing", prompt):  # in quotes, it is a dump of the message
                return place
        return PLACEMENTS[0]

    @functools.cached_property
    def takes_reasoning_as_text(self) -> bool:
        """Return whether earlier reasoning can be shown only as part of the assistant's text.

        SmolLM3's template has no field for it, and leaves a reply as the model wrote it.
        """
        question, call, result = _SAMPLE_TOOL_CHAT
        reply = call | {"reasoning_content": "Musing"}
        placed, inline = (
            self._try_render([question, place(reply), result])
            for place in (self.place_reasoning, with_reasoning_as_text)
        )
        reasons = any("<think>" in source for source in self._sources.values())
        return reasons and "Musing" not in placed and "Musing" in inline

    @functools.cached_property
    def shows_results_as_the_users(self) -> bool:
        """Return whether a model could not tell a tool's result from a message of the user's."""
        question, call, result = _SAMPLE_TOOL_CHAT
        as_result, as_user = (
            self._try_render([question, call, last], [_SAMPLE_TOOL])
            for last in (result, {"role": "user", "content": result["content"]})
        )
        return bool(as_result) and as_result == as_user

    def mishandles(self, shape: str, *, with_tools: bool) -> bool:
        """Return whether the template refuses, drops or reorders any message of a sample chat.

        `shape` has a letter for each message: System, User, Assistant, Empty reply, tool Call, Both
        text and tool call, Pair of calls, or Tool result. The result is False if even an ordinary
        chat fails, since no rearranging would help.
        """
        return not self._shows(shape, with_tools) and self._shows("UAU", with_tools)

    def _shows_sample(self, shape: str, with_tools: bool) -> bool:
        """Return whether the template renders every text of a sample chat, in order and separated.

        `shape` gives the roles, as in `mishandles`. After a last system message, the prompt must
        also end as it does after a user message, or the model would not be asked to reply.
        """
        tools, chat = [_SAMPLE_TOOL] if with_tools else [], _sample_chat(shape)
        prompt = self._try_render(chat, tools)
        if shape.endswith("S"):
            ending = self._try_render(_sample_chat("U"), tools)[-_ENDING_CHARACTERS:]
            if not prompt.endswith(ending):
                return False
        if "B" in shape and not _find_tool_form(prompt):  # the text has displaced the call
            return False
        if "P" in shape and "reprobe" not in prompt:
            return False
        texts = [message["content"] for message in chat if message["content"]]
        return re.search(".+".join(texts), prompt, re.DOTALL) is not None

    def _try_render(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = ()
    ) -> str:
        """Render a sample chat, or return "" if the template refuses it or fails."""
        with suppress(InvalidRequest, Unsupported):
            return self.render(messages, tools=tools)
        return ""

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        think: bool | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        date: datetime.date = SAMPLE_DATE,
        variables: Mapping[str, Any] = {},
    ) -> str:
        """Render a chat into the prompt text that asks the model for the next reply.

        `think` switches reasoning on or off unless it is None, and `date` is the template's today.
        `variables` are the request's own, and cannot replace the chat or the special tokens.
        Raise Unsupported if there is no template, and InvalidRequest if it refuses or fails.
        """
        source = (self._sources.get("tool_use") if tools else None) or self._sources.get("default")
        if not source:
            raise Unsupported("this model has no chat template; send it a raw prompt")
        switches = {} if think is None else dict.fromkeys(_THINK_VARIABLES, think)
        try:
            return _compile_template(source).render(
                {"documents": None, **variables},
                messages=messages,
                add_generation_prompt=True,
                tools=tools or None,
                strftime_now=lambda form: date.strftime(form),
                **self._special_tokens,
                **switches,
            )
        except InvalidRequest:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error)[:300]}"
            raise InvalidRequest(
                f"the model's chat template failed on these messages ({cause})"
            ) from None
