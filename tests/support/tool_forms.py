"""A small chat template for each form of tool call, and replies that pass through its grammar."""

import json
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from laneway_abi.processes.plans import Spellings
from laneway_abi.protocol.answers import Chunk
from laneway_daemon.text import tool_forms as forms
from laneway_daemon.text.codec import Codec
from laneway_daemon.text.files import TextFiles
from laneway_daemon.text.fragments import FragmentEncoder
from laneway_daemon.text.reasoning import Phase, ReasoningSplitter
from laneway_daemon.text.reply import ReplyText
from laneway_daemon.text.tokenizer import TokenizerJsonVocabulary
from laneway_daemon.text.tool_calls import CallParser
from laneway_engine.hooks.grammar import grammar_tokenizer
from tests.support import tiny

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
CALLS = "{% for c in m.tool_calls or [] %}"
PAIRS = "{% for k, v in c.function.arguments.items() %}"
END = "{% endfor %}"
COMMA = "{{ ', ' if not loop.last }}"
SHORT_IDS = (
    "{{ raise_exception('id') if m.role == 'tool' and m.tool_call_id | length != 9 }}"
    "{{ raise_exception('order') if m.role == 'user' and loop.index0"
    " and loop.previtem.role == 'tool' }}{{ m.tool_call_id }}"
)


def turns(body, offer="", prompt=""):
    tools = "{% if tools %}" + offer + "{{ tools | tojson }}{% endif %}"
    return tools + "{% for m in messages %}[{{ m.role }}]" + body + f"</s>{END}[assistant]{prompt}"


class Model(NamedTuple):
    form: forms.ToolForm
    template: str
    markers: list[str]


MODELS = {
    "Qwen3.5": Model(
        forms.QWEN_XML,
        turns(
            "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
            f"{{{{ m.content }}}}{CALLS}<tool_call>\n<function={NAME}>\n{PAIRS}"
            "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n"
            f"{END}</function>\n</tool_call>{END}",
            prompt="<think>",
        ),
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "Granite 3": Model(
        forms.GRANITE_3,
        turns("{{ m.content }}", offer="tools<|end_of_role|>"),
        ["<|tool_call|>", "<|end_of_role|>"],
    ),
    "SmolLM3": Model(
        forms.HERMES,
        turns("{{ m.content }}", offer=f"Use <think>, and <tool_call>{forms.HERMES.sign}"),
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "Gemma 4": Model(
        forms.GEMMA_4,
        turns(
            "{{ '<|channel>thought\n' + m.reasoning_content + '<channel|>'"
            " if m.reasoning_content }}"
            f"{{{{ m.content }}}}{CALLS}<|tool_call>call:{NAME}{{{{ '{{' }}}}{PAIRS}"
            """{{ k }}:{{ '<|"|>' + v + '<|"|>' if v is string else v }}"""
            f"{{{{ ',' if not loop.last }}}}{END}}}<tool_call|>{END}"
        ),
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    ),
    "LFM2": Model(
        forms.LFM2,
        turns("{{ m.content }}", offer="List of tools: "),
        ["<|tool_call_start|>", "<|tool_call_end|>"],
    ),
    "Mistral": Model(
        forms.MISTRAL,
        turns(
            "{% if m.content is string %}{{ m.content }}{% else %}"
            "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}"
            f"{CALLS}[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}{END}"
        ),
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    ),
    "Mistral Small 3.2": Model(
        forms.MISTRAL_WITH_IDS,
        turns(
            f"{SHORT_IDS}{{{{ m.content }}}}"
            f"{CALLS}[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{ARGUMENTS}{END}"
        ),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    ),
    "Mistral Nemo": Model(
        forms.MISTRAL_LIST,
        turns(
            "{{ messages[0].content if loop.last and m.role == 'user' }}"
            f"{SHORT_IDS}{{{{ m.content if m.role != 'system' }}}}"
            f"{{{{ '[TOOL_CALLS][' if m.tool_calls }}}}{CALLS}"
            f'{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{{{{ c.id }}}}"}}{COMMA}{END}'
            "{{ ']' if m.tool_calls }}"
        ),
        ["[TOOL_CALLS]"],
    ),
    "gpt-oss": Model(
        forms.GPT_OSS,
        "{% for t in tools or [] %}{{ '// ' + t.function.description }}"
        "{% for p in t.function.parameters.properties.values() if p.enum %}"
        "{{ 'default ' + p.get('default', '') }}{% endfor %}{% endfor %}"
        "{% for m in messages %}"
        "{{ raise_exception('markers') if '<|channel|>' in m.content }}"
        "{% if 'tool_calls' in m %}{% set c = m.tool_calls[0] %}"
        "{{ raise_exception('both') if m.content and m.thinking }}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
        f"<|start|>assistant to=functions.{NAME}<|channel|>commentary json<|message|>"
        f"{ARGUMENTS}</s>"
        "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}<|start|>assistant",
        ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"],
    ),
}


def text_files(model, *, as_controls=True):
    """Return a model's tokenizer files. Its markers are control tokens, or else added ones."""
    tokenizer = tiny.sentencepiece_tokenizer(model.markers)
    for added in tokenizer["added_tokens"]:
        added["special"] |= as_controls
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": model.template}
    files = {"tokenizer.json": tokenizer, "tokenizer_config.json": config}
    return {name: json.dumps(value).encode() for name, value in files.items()}


def vocabulary_of(files):
    return TokenizerJsonVocabulary(TextFiles(tiny.ARCHITECTURES, files))


class TextPath:
    """This joins a model's codec, grammar and parsers as a daemon does, with no weights between."""

    def __init__(self, vocabulary, template=None):
        self.codec, self.encode = Codec(vocabulary, template), FragmentEncoder(vocabulary).encode
        info = self.info = self.codec.info()
        spellings = Spellings(info.token_bytes, info.tag_tokens, info.eos_tokens)
        self._tokenizer = grammar_tokenizer(spellings, len(info.token_bytes))

    def ask(self, messages, options):
        """Prepare for the replies to a chat."""
        prompt, _ = self.codec.encode_chat(messages, options.think, options.tools)
        self._prompt_end = b"".join(self.info.token_bytes[t] for t in prompt[-16:]).decode()
        self._must_call = options.tool_choice != "auto"
        splitter = self._splitter()
        self._built = self.codec.build_grammar(
            options, splitter.phase if splitter else Phase.ANSWER
        )
        self._matcher = LLMatcher(self._tokenizer, self._built.grammar, log_level=0)
        return self

    def allows(self, reply):
        matcher = self._matcher.deep_copy()
        for token in self.encode(reply):
            if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return matcher.is_accepting() and not matcher.is_error()

    def draw(self, rng, opening="", limit=600):
        """Return the tokens of a random reply within the grammar, or None if it runs too long."""
        matcher, tokens = self._matcher.deep_copy(), self.encode(opening)
        assert matcher.consume_tokens(tokens), matcher.get_error()
        weights = np.array([self._weight(piece) for piece in self.info.token_bytes], float)
        while len(tokens) < limit:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
            assert not matcher.is_error(), (self.codec.decode(tokens), matcher.get_error())
            sums = np.cumsum(weights * mask[: len(weights)])
            token = int(np.searchsorted(sums, rng.random() * sums[-1], "right"))
            if token in self.info.eos_tokens:
                return tokens
            tokens.append(token)
            assert matcher.consume_token(token)
            if not matcher.is_stopped() and (nudge := self._nudge(matcher, rng)):
                tokens += nudge
        return None

    def parse(self, tokens, table=None):
        """Return what a client gets for a reply. `table` gives the tokens other bytes."""
        form, types = self._built.tool_form, self._built.parameter_types
        calls = form and CallParser(form, b"", types, must_call=self._must_call)
        reply = ReplyText(table or self.info.token_bytes, [], self._splitter(), calls)
        said = Chunk(0, "", [])
        for token in tokens:
            reply.feed(token, said)
        reply.finish(said)
        return said

    def parse_in_pieces(self, tokens, size):
        whole = b"".join(self.info.token_bytes[token] for token in tokens)
        pieces = [whole[at : at + size] for at in range(0, len(whole), size)]
        return self.parse(range(len(pieces)), pieces)

    def _splitter(self):
        tags = self.info.reasoning_tags
        return tags and ReasoningSplitter(tags, self._prompt_end, constrained=True)

    def _nudge(self, matcher, rng):
        """Now and then, write the end of a bare string or a part of it, as chance never would."""
        if rng.random() > 0.25:
            return []
        tokens = self.encode(rng.choice(["\n</parameter>"] * 3 + ["\n</param", "null", "12", "<|"]))
        fits = matcher.validate_tokens(tokens) == len(tokens)
        return tokens if fits and matcher.consume_tokens(tokens) else []

    @staticmethod
    def _weight(piece):
        """Favour markers and punctuation, which end things and are what a parser might misread."""
        if not piece or (len(piece) > 3 and piece[:1] in b"<["):
            return 60
        return 12 if piece in b"\"'\\,:)]}\n<" else 1 if piece.isascii() else 0.1
