"""A reply in gpt-oss's channels is split into reasoning and answer, with no marker left."""

import random

import pytest

from laneway_daemon.text import channels
from laneway_daemon.text.reasoning import ReasoningSplitter, reasoning_tags

NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


def split(reply, size):
    splitter = ReasoningSplitter(channels.TAGS, "<|start|>assistant")
    pieces = [splitter.feed(reply[at : at + size]) for at in range(0, len(reply), size)]
    return tuple(map("".join, zip(*pieces, splitter.finish(), strict=True)))


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer"),
    [
        (f"{ANALYSIS}Hm. {NEXT}{FINAL}a <| b", "Hm.", "a <| b"),
        (f"{FINAL}Hi", "", "Hi"),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}c", "a\n\nb", "c"),
        (f"<|channel|>commentary<|message|>a{NEXT}{FINAL}b<|end|>", "", "a\n\nb"),
        (f"<|channel|>commentary to=assistant{ANALYSIS}a", "a", ""),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        (" to=python<|channel|>commentary<|message|>1 + 1", "1 + 1", ""),
        (f"{ANALYSIS}a{NEXT}<|channel|>fin", "a", ""),
        ("tomorrow", "", "tomorrow"),
        ("to", "", "to"),
        ("<|channel|>" + "a" * 300, "", "a" * 300),
    ],
    ids=[
        "reasoning and answer",
        "answer alone",
        "two thoughts",
        "a remark",
        "a stray channel",
        "a typed answer",
        "a tool that was not offered",
        "cut in a header",
        "no header",
        "the start of a header that has no marker",
        "a header that never ends",
    ],
)
def test_channels_part_alike_however_the_reply_is_split(reply, reasoning, answer):
    for size in (1, 2, 5, len(reply)):
        assert split(reply, size) == (reasoning, answer)


def test_no_order_of_markers_leaves_one_in_the_reply():
    rng = random.Random(0)
    words = [*channels.MARKERS, "analysis", "final", " to=f", "to", " ", "\n", "a" * 90]
    for _ in range(150):
        reply = "".join(rng.choices(words, k=14))
        parts = split(reply, len(reply))
        assert split(reply, 1) == split(reply, 7) == parts
        assert "<|" not in "".join(parts)


def test_another_models_end_marker_is_no_sign_of_channels():
    assert reasoning_tags("<|user|>{{ text }}<|end|>") is None
    assert reasoning_tags(f"{ANALYSIS}{{{{ text }}}}<|end|>") == channels.TAGS
