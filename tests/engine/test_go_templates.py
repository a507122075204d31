"""A Go template's translation, rendered as the daemon renders it, writes what Ollama writes."""

import random
from contextlib import suppress
from functools import partial

import jinja2
import pytest

from laneway_daemon.text.folding import fold_chat
from laneway_daemon.text.reasoning import reasoning_tags
from laneway_daemon.text.template import ChatTemplate
from laneway_daemon.text.tool_forms import HERMES, LLAMA_3
from laneway_engine.checkpoint.ollama.go_syntax import UntranslatableError
from laneway_engine.checkpoint.ollama.go_template import translate_template

ROLES = {"s": "system", "u": "user", "a": "assistant"}
EXCHANGE = "{{ if .System }}S:{{ .System }};{{ end }}U:{{ .Prompt }};A:{{ .Response }};"
TURNS = """
{{- $asked := -1 }}
{{- range $i, $m := .Messages }}{{ if eq $m.Role "user" }}{{ $asked = $i }}{{ end }}{{ end }}
{{- with .System }}({{ . }}){{ end }}
{{- range $i, $_ := .Messages }}
  {{- if eq .Role "system" }}{{ continue }}
  {{- else if eq $i $asked }}[last {{ .Content }}]
  {{- else }}[{{ .Role }} {{ .Content }}]
  {{- end }}
  {{- if eq (len (slice $.Messages $i)) 1 -}} > {{- end }}
{{- end }}"""


def translated(source: str) -> ChatTemplate:
    return ChatTemplate({"default": translate_template(source)}, {})


def render(source: str, texts: str = "u1", **options) -> str:
    """Fold and render a chat that has a message for each word, whose first letter is its role."""
    template = translated(source)
    chat = [{"role": ROLES[text[0]], "content": text} for text in texts.split()]
    folded = fold_chat(chat, partial(template.mishandles, with_tools=False))
    return template.render(folded, **options)


CHATS = [
    (EXCHANGE, "u1", "U:u1;A:"),
    (EXCHANGE, "s1 u1 a1 u2", "S:s1;U:u1;A:a1;U:u2;A:"),
    (EXCHANGE, "u1 a1 s1 u2", "U:u1;A:a1;S:s1;U:u2;A:"),
    (EXCHANGE, "s1 s2 u1 u2 a1 a2", "S:s1\n\ns2;U:u1\n\nu2;A:a1\n\na2"),
    ("<{{ .Prompt }}>", "u1 a1 u2", "<u1>a1<u2>"),
    ("{{ if .Prompt }}{{ .Prompt }}:{{ .Response }}.{{ end }}!", "u1 a1 u2", "u1:a1.!u2:"),
    (TURNS, "s1 u1 a1 u2", "(s1)[user u1][assistant a1][last u2]>"),
    (TURNS, "s1 s2 u1 u2", "(s1\n\ns2)[last u1\n\nu2]>"),
]


@pytest.mark.parametrize(("source", "texts", "prompt"), CHATS)
def test_a_chat_is_written_whole_or_exchange_by_exchange(source, texts, prompt):
    assert render(source, texts) == prompt


ACTIONS = [
    ('a \n{{- " b " -}}\n c {{/* {{ no }} */}} d {{- /* x */ -}} e {{-3}}', "a b c  de -3"),
    ('{{ "\\t\\u00e9\\"}}" }}{{ `\\n{{` }}', '\té"}}\\n{{'),
    ('{{ or "" 0 "x" }} {{ and 1 "" 2 }} {{ not 0 }} {{ eq 1 2 1 }}', "x  true true"),
    (
        "{{ lt 1 1 }} {{ le 1 1 }} {{ gt 2 1 }} {{ ge 1 2 }} {{ ne 1 1 }}",
        "false true true false false",
    ),
    ('{{ print 1 2 "a" 3 }} {{ printf "%s-%d%%|%*s" "a" 1 3 "b" }}', "1 2a3 a-1%|  b"),
    ('{{ slice "abcd" 1 3 }} {{ "abc" | len | eq 3 }} {{ json "a" }}', 'bc true "a"'),
    ("{{ (index .Messages 0).Content }} {{ $.Suffix | not }}", "u1 true"),
    ("{{ $x := 1 }}{{ if true }}{{ $x := 2 }}{{ $x }}{{ end }}{{ $x }}", "21"),
    ("{{ if $x := 0 }}a{{ else }}{{ $x }}{{ end }}", "0"),
    ('{{ with "" }}a{{ else with "b" }}{{ . }}{{ end }}', "b"),
    ("{{ range .Tools }}a{{ else }}none{{ end }}", "none"),
    ("{{ range $m := .Messages }}{{ $m.Role }}{{ break }}!{{ else }}none{{ end }}", "user"),
]


@pytest.mark.parametrize(("source", "written"), ACTIONS)
def test_an_action_writes_what_it_does_in_go(source, written):
    assert render("{{ if .Messages }}" + source + "{{ end }}") == written


def test_literal_text_stays_literal_and_its_tags_can_be_found():
    text = '{% raise %} {# no #} }} " \\n \\é \r\n\t\x00 \u2028 😀 <\uff5cUser\uff5c>\n  '
    assert render(text + "{{ .Prompt }}", "u{{7*7}}") == text + "u{{7*7}}"
    assert "<\uff5cUser\uff5c>" in translate_template(text)


def test_the_date_is_the_requests():
    assert render("{{ currentDate }}") == "2025-01-01"


def test_a_template_that_shows_reasoning_thinks_unless_told_not_to():
    switches = "{{ .IsThinkSet }} {{ .Think }}"
    thinker = switches + "{{ range .Messages }}{{ with .Thinking }}<think>{{ . }}{{ end }}{{ end }}"
    assert render(switches) == "false false"
    assert render(thinker) == "true true"
    assert render(thinker, think=False) == "true false"
    reply = {"role": "assistant", "content": "", "reasoning_content": "hm"}
    assert translated(thinker).render([reply]).endswith("<think>hm")
    assert reasoning_tags(translate_template(thinker))
    assert not reasoning_tags(translate_template(switches))


@pytest.mark.parametrize("form", [HERMES, LLAMA_3])
def test_a_known_form_of_tool_call_is_found_even_if_only_a_question_shows_the_tools(form):
    call = form.head("{{ .Function.Name }}") + "{{ .Function.Arguments }}" + form.tail
    source = (
        "{{ range $i, $_ := .Messages }}"
        '{{ if and (eq .Role "user") (eq (len (slice $.Messages $i)) 1) }}{{ $.Tools }}{{ end }}'
        "[{{ .Content }}{{ range .ToolCalls }}" + call + "{{ end }}]{{ end }}"
    )
    assert translated(source).tool_form == form


@pytest.mark.parametrize("condition", [".Content", "not .ToolCalls"])
def test_text_beside_a_call_is_kept_though_the_template_shows_only_one_of_them(condition):
    call = HERMES.head("{{ .Function.Name }}") + "{{ .Function.Arguments }}" + HERMES.tail
    template = translated(
        "{{ range .Messages }}[{{ if " + condition + " }}{{ .Content }}"
        "{{ else }}{{ range .ToolCalls }}" + call + "{{ end }}{{ end }}]{{ end }}"
    )
    calls = [{"function": {"name": "f", "arguments": {}}}]
    chat = [{"role": "assistant", "content": "Wait", "tool_calls": calls}]
    prompt = template.render(fold_chat(chat, partial(template.mishandles, with_tools=False)))
    assert prompt == "[Wait][" + HERMES.head("f") + "{}" + HERMES.tail + "]"


def test_a_range_over_a_map_goes_by_sorted_key():
    source = (
        "{{ if .Messages }}{{ range .Tools }}"
        "{{ range $name, $p := .Function.Parameters.Properties }}"
        "{{ $name }}={{ $p.Type }}{{ .Description }};{{ end }}{{ end }}{{ end }}"
    )
    properties = {"items": {"type": "string"}, "Z": {"type": "integer", "description": "!"}}
    tool = {"function": {"name": "f", "parameters": {"properties": properties}}}
    assert render(source, tools=[tool]) == "Z=integer!;items=string;"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ('{{ define "x" }}', "`define`"),
        ("{{ html .Prompt }}", "`html`"),
        ("{{ .__class__ }}", "field .__class__"),
        ('{{ printf "%q" .Prompt }}', "'%q'"),
        ("{{ $x }}", r"uses \$x before"),
        ("{{ if 1 }}{{ $x := 1 }}{{ end }}{{ $x = 2 }}", r"sets \$x before"),
        ("{{ $x, $y := 1 }}", "two variables"),
        ("{{ if .System }}", "no `end`"),
        ("{{ end }}", "belongs to no block"),
        ("{{ break }}", "outside any `range`"),
        ("{{ .Prompt", "cannot be read"),
        ("{{ 1.5 }}", "cannot be read"),
        ('{{ "\\ud800" }}', "is not valid"),
        ("{{ (.Prompt }}", "never closed"),
        ("{{ .Prompt .System }}", "no function"),
        ("{{ print .Response 1 }}", "inside an expression"),
        pytest.param("{{ if 1 }}" * 5000, "nests deeper", id="blocks"),
        pytest.param("{{" + "(" * 50_000 + "}}", "nests deeper", id="parentheses"),
        pytest.param("x" * 70_000, "over 65,536 characters", id="length"),
    ],
)
def test_what_has_no_translation_is_refused_by_name(source, reason):
    with pytest.raises(UntranslatableError, match=reason):
        translate_template(source)


def test_a_mangled_template_is_refused_or_becomes_valid_jinja():
    generator, environment = random.Random(0), jinja2.Environment()
    environment.add_extension("jinja2.ext.loopcontrols")
    sources, translations = [TURNS, EXCHANGE, *(source for source, _ in ACTIONS)], 0
    for _ in range(200):
        source = generator.choice(sources)
        at = generator.randrange(len(source))
        inserted = generator.choice(["", *'{}()|$.-"`\\=,%# '])
        mangled = source[:at] + inserted + source[at + generator.randrange(3) :]
        with suppress(UntranslatableError):
            environment.parse(translate_template(mangled))
            translations += 1
    assert 20 < translations < 180
