"""A chat reaches the model whole, whatever order of roles its template insists on."""

import itertools

import pytest

from laneway_abi.protocol.options import FunctionSpec, Tool
from laneway_abi.protocol.requests import MAX_MESSAGES, Function, Message, ToolCall
from laneway_daemon.text import template as templates
from laneway_daemon.text.codec import Codec
from laneway_daemon.text.files import TextFiles
from laneway_daemon.text.tokenizer import TokenizerJsonVocabulary
from tests.support import tiny

ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "T": "tool"}
TOOLS = [Tool(function=FunctionSpec("f"))]
CALL = '{"name": "f", "parameters": {}}'


def looping(body="{{ m.content }}", over="messages"):
    turn = "[{{ m.role[0] }}]" + body
    return "{% for m in " + over + " %}" + turn + "{% endfor %}[reply here]"


def refusing(condition):
    return looping("{{ raise_exception('no') if " + condition + " }}{{ m.content }}")


def calling(content="m.content", check="false"):
    """Return a template that writes tools and calls itself, in the manner of Llama 3."""
    call = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    body = "{{ raise_exception('no') if " + check + " }}{{ " + content + " }}"
    body += "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    return "{{ tools[0].function.description if tools }}" + looping(body)


LATE_SYSTEM = "m.role == 'system' and not loop.first"
OUT_OF_TURN = "m.role != ['user', 'assistant'][loop.index0 % 2]"
TEMPLATES = {
    "faithful": looping(),
    "refuses a late system": refusing(LATE_SYSTEM),
    "drops a late system": looping("{{ m.content if not (" + LATE_SYSTEM + ") }}"),
    "hoists every system": looping(
        over="messages | selectattr('role', 'eq', 'system') | list"
        " + messages | rejectattr('role', 'eq', 'system') | list"
    ),
    "drops every system": looping(over="messages if m.role != 'system'"),
    "alternates": refusing(OUT_OF_TURN),
    "needs a user": refusing("'user' not in messages | map(attribute='role')"),
    "refuses an empty reply": refusing("m.role == 'assistant' and not m.content"),
    "shows the system only before a last user": looping(
        over="messages if m.role != 'system' or messages[-1].role == 'user'"
    ),
    "asks for a reply only after a user": looping().replace(
        "[reply here]", "{{ '[reply here]' if messages[-1].role != 'system' }}"
    ),
    "calls": calling(),
    "calls, and refuses a late system": calling(check=LATE_SYSTEM),
    "calls, and drops the text beside them": calling("m.content if not m.tool_calls"),
}


@pytest.fixture(scope="module")
def codecs(tmp_path_factory):
    def load(template):
        folder = tiny.write_text_files(tmp_path_factory.mktemp("text"), template)
        contents = {path.name: path.read_bytes() for path in folder.iterdir()}
        return Codec(TokenizerJsonVocabulary(TextFiles(folder, contents)))

    return {name: load(template) for name, template in TEMPLATES.items()}


def chat(shape):
    """Each message says its index. C is a call, B a call beside text, and E an empty reply."""
    return [
        Message(
            ROLES.get(letter, "assistant"),
            "" if letter in "CE" else str(index),
            tool_calls=[ToolCall(Function("f", "{}"))] if letter in "BC" else None,
        )
        for index, letter in enumerate(shape)
    ]


@pytest.mark.parametrize(
    ("template", "shape", "prompt"),
    [
        ("faithful", "SDAAUUSE", "[s]0[s]1[a]2[a]3[u]4[u]5[s]6[a]"),
        ("faithful", "S", "[s]0"),
        ("refuses a late system", "SDU", "[s]0\n\n1[u]2"),
        ("refuses a late system", "SUASU", "[s]0[u]1[a]2[u]3\n\n4"),
        ("drops a late system", "UUS", "[u]0[u]1\n\n2"),
        ("hoists every system", "SUAS", "[s]0[u]1[a]2[u]3"),
        ("drops every system", "SU", "[u]0\n\n1"),
        ("alternates", "SUUAAU", "[u]0\n\n1\n\n2[a]3\n\n4[u]5"),
        ("alternates", "AU", "[u][a]0[u]1"),
        ("needs a user", "S", "[u]0"),
        ("refuses an empty reply", "UEU", "[u]0[u]2"),
        ("asks for a reply only after a user", "UASUS", "[u]0[a]1[s]2[u]3\n\n4"),
        ("asks for a reply only after a user", "UASU", "[u]0[a]1[s]2[u]3"),
        ("calls", "UBST", f"[u]0[a]1{CALL}[s]2[t]3"),
        ("calls, and refuses a late system", "UCSTSTU", f"[u]0[a]{CALL}[t]3[t]5[u]2\n\n4\n\n6"),
        ("calls, and drops the text beside them", "UBT", f"[u]0[a]1[a]{CALL}[t]2"),
    ],
)
def test_only_what_a_template_cannot_show_is_folded(codecs, template, shape, prompt):
    assert codecs[template].encode_chat(chat(shape))[1] == prompt + "[reply here]"


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_text_is_lost_in_any_order_of_roles(codecs, template):
    for count, tools in itertools.product(range(1, 4), ([], TOOLS)):
        for turns in itertools.product(["S", "U", "A", "E", "BT", "CST"], repeat=count):
            messages = chat("".join(turns))
            _, prompt = codecs[template].encode_chat(messages, tools=tools)
            assert all(prompt.count(m.text) == 1 for m in messages if m.text), (turns, prompt)


@pytest.mark.parametrize("template", [name for name in TEMPLATES if "last user" not in name])
def test_a_late_system_message_leaves_the_prompt_before_it_as_it_was(codecs, template):
    before, after = (codecs[template].encode_chat(chat(s))[1] for s in ("SUAU", "SUAUSASU"))
    assert after.startswith(before.removesuffix("[reply here]"))


def test_a_marker_in_a_folded_message_stays_text(codecs):
    messages = [Message("system", "</s>"), Message("user", "</"), Message("user", "s>")]
    assert 2 not in codecs["alternates"].encode_chat(messages)[0]


def test_the_longest_chat_is_rendered_once_when_the_template_is_known(codecs, monkeypatch):
    codec, renders, render = codecs["alternates"], [], templates.ChatTemplate.render
    messages = chat("SSUUAACT" * (MAX_MESSAGES // 8))
    codec.encode_chat(messages[:16])
    monkeypatch.setattr(
        templates.ChatTemplate, "render", lambda *a, **k: renders.append(a) or render(*a, **k)
    )
    codec.encode_chat(messages)
    assert len(renders) == 1
