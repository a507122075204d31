"""The codec turns prompts and chats into tokens, and tokens into text."""

import datetime
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from laneway_abi.protocol.options import Options, Tool
from laneway_abi.protocol.requests import Message, SourceFile
from laneway_daemon.text import channels
from laneway_daemon.text.infill import InfillLayout
from laneway_daemon.text.messages import BuiltGrammar, TextInfo
from laneway_daemon.text.reasoning import Phase, continued_text, reasoning_tags
from laneway_daemon.text.rendering import render_chat
from laneway_daemon.text.template import SAMPLE_DATE, ChatTemplate
from laneway_daemon.text.tool_forms import HERMES, forms_mentioned
from laneway_daemon.text.tool_prompt import Fields
from laneway_daemon.text.vocabulary import Vocabulary

_TAG = re.compile(r"[<\[].+[>\]]")


class Codec:
    """This tokenizes one model's prompts and chats, and builds its grammars, in a text process.

    In its methods, a marker is the text of a control token, or of an added token such as <think>
    that the chat template writes.
    """

    def __init__(self, vocabulary: Vocabulary, chat_template: str | None = None) -> None:
        """Prepare to encode. A `chat_template` replaces all of the model's own templates."""
        self.decode = vocabulary.decode
        self._vocabulary, self._conventions = vocabulary, vocabulary.conventions
        templates = {"default": chat_template} if chat_template else self._conventions.templates
        self._template = ChatTemplate(templates, self._conventions.special_tokens)
        self._source = "".join(templates.values())
        self._tags = reasoning_tags(self._source)
        framing = [text for form in forms_mentioned(self._source) for text in form.texts]
        framing += channels.MARKERS if self._tags == channels.TAGS else ()
        self._parsed = "\n".join([*framing, *HERMES.texts, *(self._tags or ())])
        frames = "\n".join(framing)
        tags = {
            tag: token
            for tag, token in vocabulary.added.items()
            if _TAG.fullmatch(tag) and (tag in self._source or tag in frames)
        }
        self._infill = InfillLayout({**vocabulary.added, **vocabulary.controls})
        self._markers = {**vocabulary.controls, **tags, **self._infill.tokens}
        # A GGUF may make ordinary tokens of a form's control tokens, so that a parser sees them.
        demoted = [tag for tag in tags if tag in frames and tag not in "".join(HERMES.texts)]
        self._any_control = pattern_for_any([*vocabulary.controls, *demoted])
        self._any_marker = pattern_for_any(self._markers)
        self._secret = secrets.token_hex(12)
        self._markers_by_secret_name = {
            self._secret_name_of(marker): marker for marker in self._markers
        }

    def info(self) -> TextInfo:
        """Return the `TextInfo` with which the daemon decodes replies without a tokenizer."""
        table, controls = self._vocabulary.token_bytes(), self._vocabulary.controls
        ends = sorted(token for token in self._conventions.eos_tokens if 0 <= token < len(table))
        for token in ends:
            table[token] = b""
        visible = [
            tag
            for tag, token in controls.items()
            if _TAG.fullmatch(tag) and tag in self._parsed and token not in ends
        ]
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
            self._tags,
            sorted(self._conventions.suppressed_tokens),
            sorted(self._infill.tokens.values()),
        )

    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """Tokenize a raw prompt, turning the text of each special token into that token.

        The tokenizer adds its beginning-of-sequence token (BOS), unless the text opens with one.
        The flags are those of `Tokenize`.
        """
        if not parse_special:
            return self._bos() * add_special + self._vocabulary.encode_parts([text], self._markers)
        bos = self._conventions.special_tokens.get("bos_token")
        has_bos = bool(bos and text.startswith(bos))
        return self._vocabulary.encode(text, add_special=add_special and not has_bos)

    def encode_infill(self, prefix: str, suffix: str, files: Sequence[SourceFile]) -> list[int]:
        """Return the prompt that asks for what lies between two texts, which stay plain."""
        parts = self._infill.parts(prefix, suffix, files)
        return self._bos() + self._vocabulary.encode_parts(parts, self._markers)

    def _bos(self) -> list[int]:
        """Return the beginning-of-sequence token in a list, if the tokenizer adds one."""
        bos = self._vocabulary.controls.get(self._conventions.special_tokens.get("bos_token", ""))
        return [
            token for token in self._vocabulary.encode("", add_special=True)[:1] if token == bos
        ]

    def encode_chat(
        self,
        messages: Sequence[Message],
        think: bool | None = None,
        tools: Sequence[Tool] = (),
        date: datetime.date = SAMPLE_DATE,
        variables: Mapping[str, Any] = {},
        *,
        continues: bool = False,
        context: Sequence[int] = (),
    ) -> tuple[list[int], str]:
        """Render a chat through the chat template, and return the prompt as tokens and as text.

        Special-token text that the template writes becomes those tokens, while such text in a
        message or tool stays plain text. Only assistant messages keep tags such as <think>, which
        templates look for. With `continues`, the prompt ends inside the last message. A `context`
        has the tokens of earlier turns, up to the end of a reply.
        """
        disguised = [
            self._disguise_markers(
                _to_template_message(m),
                self._any_control if m.role == "assistant" else self._any_marker,
            )
            for m in messages
        ]
        begun = disguised.pop() if continues else None
        reply_end = f"{self._secret}end"
        if context:
            turn = [
                {"role": "user", "content": "Hello"},
                {"role": "assistant", "content": reply_end},
            ]
            disguised = [*turn, *(each for each in disguised if each["role"] != "system")]
        shown = [replace(it, function=replace(it.function, input_grammar=None)) for it in tools]
        offered = self._disguise_markers(msgspec.to_builtins(shown), self._any_marker)
        own = self._disguise_markers(dict(variables), self._any_marker)
        chat = disguised or [{"role": "user", "content": ""}]
        rendered = render_chat(self._template, chat, offered, think, date, own)
        if begun:
            reasoning = begun.get("reasoning_content", "")
            rendered += continued_text(self._tags, rendered, reasoning, begun["content"])
        if context:
            tokens, text = self._encode_rendered(rendered.partition(reply_end)[2])
            return [*context, *tokens], text
        if (bos := self._conventions.chat_bos) is None:
            return self._encode_rendered(rendered)
        marker = self._conventions.special_tokens["bos_token"]
        rest = re.sub(rf"\A(?:\s*{re.escape(marker)})+", "", rendered)
        tokens, text = self._encode_rendered(rest)
        return [bos, *tokens], marker + text

    def _encode_rendered(self, rendered: str) -> tuple[list[int], str]:
        """Tokenize a chat template's output, and return the tokens and the restored text.

        Placeholders from `_disguise_markers` become special-token text again, but are tokenized as
        plain text.
        """
        if self._secret not in rendered:
            return self._vocabulary.encode(rendered, add_special=False), rendered
        parts = [
            self._markers[part] if index % 2 else self._reveal_markers(part)
            for index, part in enumerate(self._any_marker.split(rendered))
        ]
        return self._vocabulary.encode_parts(parts, self._markers), self._reveal_markers(rendered)

    def build_grammar(self, options: Options, phase: Phase) -> BuiltGrammar:
        """Build the llguidance grammar for a request's options, and pick its tool call syntax.

        `phase` says whether the reply starts inside its reasoning. The result's `tool_form` is None
        if no tool may be called.
        """
        from laneway_daemon.text.grammar import build_grammar  # llguidance is for this alone

        form = (self._template.tool_form or HERMES) if options.tools else None
        return build_grammar(options, form, self._tags, phase)

    def _secret_name_of(self, marker: str) -> str:
        """Return the secret placeholder that hides a special token's text from the template."""
        return f"{self._secret}{self._markers[marker]}x"

    def _disguise_markers(self, value: Any, markers: re.Pattern[str]) -> Any:
        """Copy a JSON value, replacing special-token text in its strings with placeholders.

        `markers` matches the text to replace. `_reveal_markers` puts it back after rendering.
        """
        if isinstance(value, dict):
            return {
                self._disguise_markers(key, markers): self._disguise_markers(item, markers)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._disguise_markers(item, markers) for item in value]
        if isinstance(value, str):
            return markers.sub(lambda found: self._secret_name_of(found[0]), value)
        return value

    def _reveal_markers(self, text: str) -> str:
        """Replace each placeholder from `_disguise_markers` with its special token's text."""
        return re.sub(
            f"{self._secret}[0-9]+x", lambda found: self._markers_by_secret_name[found[0]], text
        )


def pattern_for_any(markers: Iterable[str]) -> re.Pattern[str]:
    """Return a regex that captures any one of these literal strings, preferring the longest."""
    longest_first = sorted(markers, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _to_template_message(message: Message) -> Fields:
    """Convert a `Message` to the dict that chat templates expect, with its content as one string.

    Tool call arguments are parsed if they are JSON, and the role "developer" becomes "system".
    """
    role = "system" if message.role == "developer" else message.role
    fields: Fields = msgspec.to_builtins(message) | {"role": role, "content": message.text}
    if reasoning := fields.pop("reasoning", None):
        fields["reasoning_content"] = reasoning
    if not message.tool_calls:  # some templates ask only whether the field is there
        fields.pop("tool_calls", None)
    for call in fields.get("tool_calls", ()):
        with suppress(ValueError, RecursionError):  # what a model wrote need not be JSON
            call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"])
    return fields
