"""Turns prompts and chats into tokens, and tokens into text."""

import datetime
import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from laneway_abi.protocol.options import Options, Tool
from laneway_abi.protocol.requests import Message
from laneway_daemon.text.folding import fold_chat
from laneway_daemon.text.messages import Built, TextInfo
from laneway_daemon.text.reasoning import Phase, reasoning_tags
from laneway_daemon.text.template import SAMPLE_DATE, ChatTemplate
from laneway_daemon.text.tool_forms import HERMES
from laneway_daemon.text.tool_prompt import Fields, with_tool_prompt
from laneway_daemon.text.vocabulary import Vocabulary

_TAG = re.compile(r"[<\[].+[>\]]")


class Codec:
    """A marker is a control token, or an added token such as <think> that the template writes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.decode = vocabulary.decode
        self._vocabulary, self._conventions = vocabulary, vocabulary.conventions
        self._template = ChatTemplate(self._conventions.templates, self._conventions.special_tokens)
        self._source = "".join(self._conventions.templates.values())
        tags = {
            tag: token
            for tag, token in vocabulary.added.items()
            if _TAG.fullmatch(tag) and tag in self._source
        }
        self._markers = {**vocabulary.controls, **tags}
        self._control, self._marker = any_of(vocabulary.controls), any_of(self._markers)
        self._secret = secrets.token_hex(12)
        self._spellings = {self._alias(marker): marker for marker in self._markers}

    def info(self) -> TextInfo:
        table, controls = self._vocabulary.token_bytes(), self._vocabulary.controls
        ends = sorted(token for token in self._conventions.eos_tokens if 0 <= token < len(table))
        for token in ends:
            table[token] = b""
        tags = reasoning_tags(self._source)
        parsed = (*(tags or ()), HERMES.before, HERMES.after)
        visible = controls.keys() & {tag for text in parsed for tag in _TAG.findall(text)}
        for tag in visible:  # the reply's parsers must see them
            table[controls[tag]] = tag.encode()
        whole = [token for tag, token in self._vocabulary.added.items() if _TAG.fullmatch(tag)]
        whole += [controls[tag] for tag in visible]
        control = {token: self.decode([token]) for token in (*controls.values(), *ends)}
        return TextInfo(
            self._conventions.fingerprint,
            table,
            control,
            ends,
            self._conventions.defaults,
            whole,
            tags,
            sorted(self._conventions.suppressed_tokens),
        )

    def encode(self, text: str) -> list[int]:
        """A raw prompt's control markers are control tokens. It gets a BOS unless it has one."""
        bos = self._conventions.special_tokens.get("bos_token")
        return self._vocabulary.encode(text, add_special=not (bos and text.startswith(bos)))

    def encode_chat(
        self,
        messages: Sequence[Message],
        think: bool | None = None,
        tools: Sequence[Tool] = (),
        date: datetime.date = SAMPLE_DATE,
    ) -> tuple[list[int], str]:
        """Only the template's own markers become tokens; those in a message stay text.

        To tell them apart, a message's markers pass through the template under secret names. The
        model's own turns keep their tags, which templates look for.
        """
        disguised = [
            self._disguised(_fields(m), self._control if m.role == "assistant" else self._marker)
            for m in messages
        ]
        offered = self._disguised(msgspec.to_builtins(list(tools)), self._marker)
        rendered = self._render(disguised, think, offered, date)
        if (bos := self._conventions.chat_bos) is None:
            return self._encode_rendered(rendered)
        marker = self._conventions.special_tokens["bos_token"]
        rest = re.sub(rf"\A(?:\s*{re.escape(marker)})+", "", rendered)
        tokens, text = self._encode_rendered(rest)
        return [bos, *tokens], marker + text

    def _encode_rendered(self, rendered: str) -> tuple[list[int], str]:
        """Return the tokens and the true text of a prompt that may hold disguised markers."""
        if self._secret not in rendered:
            return self._vocabulary.encode(rendered, add_special=False), rendered
        parts = [
            self._markers[part] if index % 2 else self._revealed(part)
            for index, part in enumerate(self._marker.split(rendered))
        ]
        return self._vocabulary.encode_parts(parts, self._markers), self._revealed(rendered)

    def build_grammar(self, options: Options, phase: Phase) -> Built:
        from laneway_daemon.text.grammar import build_grammar  # llguidance is for this alone

        form = (self._template.tool_form or HERMES) if options.tools else None
        grammar = build_grammar(options, form, reasoning_tags(self._source), phase)
        return Built(grammar, None if options.tool_choice == "none" else form)

    def _render(
        self, messages: list[Fields], think: bool | None, tools: list[Fields], date: datetime.date
    ) -> str:
        template = self._template
        if not (template.tool_form if tools else template.writes_past_calls):
            messages, tools = with_tool_prompt(messages, tools), []
        elif tools and not template.takes_bare_tools:
            tools = [tool | {"function": _filled(tool["function"])} for tool in tools]
        folded = fold_chat(messages, partial(template.mishandles, with_tools=bool(tools)))
        return template.render(folded, think, tools, date)

    def _alias(self, marker: str) -> str:
        return f"{self._secret}{self._markers[marker]}x"

    def _disguised(self, value: Any, markers: re.Pattern[str]) -> Any:
        if isinstance(value, dict):
            return {
                self._disguised(key, markers): self._disguised(item, markers)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._disguised(item, markers) for item in value]
        if isinstance(value, str):
            return markers.sub(lambda found: self._alias(found[0]), value)
        return value

    def _revealed(self, text: str) -> str:
        return re.sub(f"{self._secret}[0-9]+x", lambda found: self._spellings[found[0]], text)


def any_of(markers: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(markers, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _filled(function: Fields) -> Fields:
    empty = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    return empty | function


def _fields(message: Message) -> Fields:
    """As templates expect a message: its content as one string, and arguments as an object."""
    role = "system" if message.role == "developer" else message.role
    fields: Fields = msgspec.to_builtins(message) | {"role": role, "content": message.text}
    if reasoning := fields.pop("reasoning", None):
        fields["reasoning_content"] = reasoning
    for call in fields.get("tool_calls", ()):
        with suppress(ValueError, RecursionError):  # what a model wrote need not be JSON
            call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"])
    return fields
