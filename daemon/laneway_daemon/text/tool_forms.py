"""Models write their tool calls in one of these forms."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from laneway_daemon.text.notations import GEMMA, PYTHON, XML, Notation, write_arguments

ID = "\0"  # in a form's text, this stands for a call's id
ID_CHARACTERS = 9  # Mistral's templates refuse an id of any other length
ID_PATTERN = f"[a-zA-Z0-9]{{{ID_CHARACTERS}}}"


class ToolForm(Struct, frozen=True):
    """This describes a model's syntax for tool calls, for the grammar, the parser and the prompt.

    A reply's calls are a trigger, `opening`, the calls with `separator` between them, and
    `closing`. A call is `before_name`, the tool's name, `after_name`, the arguments and
    `after_arguments`. Where a field has several spellings, the model may write any of them, and
    the first is its template's.
    """

    triggers: tuple[str, ...]
    before_name: str = ""
    after_name: tuple[str, ...] = ("",)
    after_arguments: tuple[str, ...] = ("",)
    opening: str = ""
    separator: str | None = None  # with none, a reply has one call at most
    closing: str = ""
    notation: Notation | None = None  # with none, the arguments are JSON
    sign: str = ""  # a template that writes no calls shows this form by offering tools with it

    @property
    def trigger(self) -> str:
        """Return the usual text that signals a reply's first call."""
        return self.triggers[0]

    @property
    def is_bare(self) -> bool:
        """Return whether no marker sets a call apart, so that it must be the whole reply."""
        return self.trigger == "{"

    @property
    def has_ids(self) -> bool:
        """Return whether the template writes each call's id, which must match `ID_PATTERN`."""
        return ID in self.after_name[0] + self.after_arguments[0]

    @property
    def tail(self) -> str:
        """Return the text that follows the arguments of a reply's last call."""
        return self.after_arguments[0] + self.closing

    @property
    def texts(self) -> list[str]:
        """Return each fixed text of the form that may hold a special token."""
        quote = self.notation.quote if self.notation else ""
        return [*self.triggers, *self.after_name, *self.after_arguments, self.closing, quote]

    def head(self, name: str) -> str:
        """Return the text of a reply's first call, to the tool `name`, up to its arguments."""
        return self.trigger + self.opening + self.before_name + name + self.after_name[0]

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        """Return the text of a message's calls, which are given as chat templates get them."""
        written = (
            self.before_name
            + call["function"]["name"]
            + self.after_name[0].replace(ID, call.get("id", ""))
            + write_arguments(call["function"]["arguments"], self.notation)
            + self.after_arguments[0].replace(ID, call.get("id", ""))
            for call in calls
        )
        separator = "\n" + self.trigger if self.separator is None else self.separator
        return self.trigger + self.opening + separator.join(written) + self.closing


HERMES = ToolForm(  # also Qwen3's, Granite 4's and SmolLM3's
    ("<tool_call>",),
    '\n{"name": "',
    ('", "arguments": ',),
    ("}\n</tool_call>",),
    separator="\n<tool_call>",
    sign='{"name": <function-name>, "arguments": <args-json-object>}',
)
LLAMA_3 = ToolForm(("{",), '"name": "', ('", "parameters": ',), ("}",))
QWEN_XML = ToolForm(
    ("<tool_call>",),
    "\n<function=",
    (">\n",),
    ("\n</tool_call>",),
    separator="\n<tool_call>",
    notation=XML,
)
GRANITE_3 = ToolForm(
    ("<|tool_call|>", "<tool_call>"),  # Granite 3.1 may spell out the second for its token
    '{"name": "',
    ('", "arguments": ',),
    ("}",),
    opening="[",
    separator=", ",
    closing="]",
    sign="tools<|end_of_role|>",
)
GEMMA_4 = ToolForm(
    ("<|tool_call>",),
    "call:",
    after_arguments=("<tool_call|>",),
    separator="<|tool_call>",
    notation=GEMMA,
)
LFM2 = ToolForm(
    ("<|tool_call_start|>",),
    opening="[",
    separator=", ",
    closing="]<|tool_call_end|>",
    notation=PYTHON,
    sign="List of tools: ",
)
MISTRAL = ToolForm(("[TOOL_CALLS]",), after_name=("[ARGS]",), separator="[TOOL_CALLS]")
MISTRAL_WITH_IDS = ToolForm(
    ("[TOOL_CALLS]",), after_name=(f"[CALL_ID]{ID}[ARGS]", "[ARGS]"), separator="[TOOL_CALLS]"
)
MISTRAL_LIST = ToolForm(
    ("[TOOL_CALLS]",),
    '{"name": "',
    ('", "arguments": ',),
    (f', "id": "{ID}"}}', "}"),
    opening="[",
    separator=", ",
    closing="]",
)
GPT_OSS = ToolForm(  # a call is a message's header and body, as `channels.py` describes
    ("<|start|>assistant to=functions.",),
    after_name=tuple(
        f"{channel}{kind}<|message|>"
        for channel in ("<|channel|>commentary", "")
        for kind in (" json", " <|constrain|>json", "<|constrain|>json", "")
    ),
)
FORMS = (
    HERMES,
    LLAMA_3,
    QWEN_XML,
    GRANITE_3,
    GEMMA_4,
    LFM2,
    MISTRAL,
    MISTRAL_WITH_IDS,
    MISTRAL_LIST,
    GPT_OSS,
)


def forms_mentioned(template: str) -> list[ToolForm]:
    """Return the forms whose trigger or sign is in a template's source, without rendering it."""
    return [form for form in FORMS if form.trigger in template or (form.sign or ID) in template]
