import random

import pytest

from laneway_abi.protocol.answers import Chunk
from laneway_daemon.text.reasoning import ReasoningSplitter
from laneway_daemon.text.reply import ReplyText

TAGS = ("<think>", "</think>")


def chunks(reply, count):
    """What each token releases, and then what the end does."""
    released = []
    for token in range(count):
        if not reply.stopped:
            released.append(Chunk(0, "", []))
            reply.feed(token, released[-1])
    released.append(Chunk(0, "", []))
    reply.finish(released[-1])
    return released


def stream(pieces, stops=()):
    reply = ReplyText(pieces, stops)
    return [chunk.text for chunk in chunks(reply, len(pieces))], bool(reply.stopped)


@pytest.mark.parametrize(
    ("pieces", "stops", "released", "stopped"),
    [
        ([b"a\xf0\x9f", b"\x99", b"\x82b"], [], ["a", "", "🙂b", ""], False),
        ([b"a", b"\x99", b"b"], [], ["a", "\ufffd", "b", ""], False),
        ([b"a\xe2\x82"], [], ["a", "\ufffd"], False),
        ([b"one E", b"N", b"D two"], ["END"], ["one ", "", "", ""], True),
        ([b"xEN", b"D\xe2"], ["END"], ["x", "", ""], True),
        ([b"xEN", b"E", b"N"], ["END"], ["x", "EN", "", "EN"], False),
        ([b"aa", b"a", b"b"], ["aab"], ["", "a", "", ""], True),
        ([b"abcd"], ["abcd", "bc"], ["a", ""], True),
    ],
    ids=[
        "split",
        "stray",
        "cut",
        "stop",
        "stop beside a part",
        "false start",
        "overlap",
        "first to end",
    ],
)
def test_only_whole_characters_that_cannot_begin_a_stop_are_released(
    pieces, stops, released, stopped
):
    assert stream(pieces, stops) == (released, stopped)


def test_the_text_does_not_depend_on_where_tokens_end():
    rng = random.Random(1)
    for _ in range(2000):
        data = b"".join(
            rng.choices([b"a", b"b", "é".encode(), "🙂".encode(), b"\x99", b"\xe2"], k=12)
        )
        stops = [
            "".join(rng.choices("abé🙂", k=rng.randint(1, 4))) for _ in range(rng.randrange(3))
        ]
        cuts = sorted(rng.choices(range(len(data)), k=5))
        released, stopped = stream(
            [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], stops
        )

        whole = data.decode(errors="replace")
        matches = [
            (end, end - len(s))
            for end in range(len(whole) + 1)
            for s in stops
            if whole[:end].endswith(s)
        ]
        assert ("".join(released), stopped) == (
            whole[: min(matches)[1]] if matches else whole,
            bool(matches),
        )


@pytest.mark.parametrize(
    ("prompt_end", "text", "reasoning", "answer"),
    [
        (
            "",
            "\n<think>\na < b\n\nSTOP c\n</think>\n\nd <think>e</think>",
            "a < b\n\nSTOP c",
            "d <think>e</think>",
        ),
        ("", "<think></think>x STOP y", "", "x "),
        ("", "<think>cut short </thi", "cut short </thi", ""),
        ("", " <thin air", "", " <thin air"),
        ("", " <thin", "", " <thin"),
        ("assistant\n<think>\n", "a</think> b", "a", "b"),
        ("<think>\n\n</think>\n\n", "<think>a", "", "<think>a"),
    ],
)
def test_reasoning_is_kept_apart_wherever_tokens_end(prompt_end, text, reasoning, answer):
    for size in range(1, len(text) + 1):
        pieces = [text[at : at + size].encode() for at in range(0, len(text), size)]
        released = chunks(
            ReplyText(pieces, ["STOP"], ReasoningSplitter(TAGS, prompt_end)), len(pieces)
        )
        assert "".join(chunk.reasoning for chunk in released) == reasoning
        assert "".join(chunk.text for chunk in released) == answer


def test_reasoning_streams():
    pieces = [b"<think>", b"one", b" ", b"two\n", b"</think>", b"three"]
    released = chunks(ReplyText(pieces, [], ReasoningSplitter(TAGS, "")), len(pieces))
    assert [chunk.reasoning for chunk in released] == ["", "one", "", " two", "", "", ""]


MARKERS = {0: "<|start|>", 1: "<|end|>"}


def with_markers(pieces, stops, reasoning=None):
    """Return a reply and its tokens. A piece is text, or the number of a control token."""
    table = [b""] * len(MARKERS) + [str(piece).encode() for piece in pieces]
    tokens = [p if isinstance(p, int) else len(MARKERS) + at for at, p in enumerate(pieces)]
    return ReplyText(table, stops, reasoning, control_text=MARKERS), tokens


@pytest.mark.parametrize(
    ("pieces", "stops", "released", "stopped"),
    [
        (["a", 0], ["<|start|>"], ["a", "", ""], "<|start|>"),
        (["a\n", 0, "us", "er!"], ["\n<|start|>user"], ["a", "", "", "", ""], "\n<|start|>user"),
        (["a\n", 0, "us", "b"], ["\n<|start|>user"], ["a", "", "", "\nusb", ""], ""),
        (["a\n", 0], ["\n<|start|>user"], ["a", "", "\n"], ""),
        (["a\n", "user"], ["\n<|start|>user"], ["a", "\nuser", ""], ""),
        ([1, "\n", 0], ["<|end|>\n<|start|>"], ["", "", "", ""], "<|end|>\n<|start|>"),
        (["a<|st", "art|>"], ["<|start|>"], ["a", "", ""], "<|start|>"),
        ([1, "a", 0], ["end", "|", "<|start", "<|end|>b"], ["", "a", "", ""], ""),
        (["E", 0, 1, "ND"], ["END", "<|start|>x"], ["", "", "", "", ""], "END"),
        (["ab"], ["b", "ab<|end|>"], ["a", ""], "b"),
    ],
    ids=[
        "alone",
        "inside",
        "false start",
        "cut",
        "absent",
        "two",
        "spelt in text",
        "part of a marker",
        "ordinary stop across",
        "first to end",
    ],
)
@pytest.mark.parametrize("copied", [False, True])
def test_a_stop_string_matches_a_control_token_only_by_its_whole_marker(
    pieces, stops, released, stopped, copied
):
    (reply, tokens), said = with_markers(pieces, stops), [Chunk(0, "", []) for _ in released]
    for token, chunk in zip(tokens, said, strict=False):
        if copied:
            original, reply = reply, reply.copy()
            original.feed(len(MARKERS), Chunk(0, "", []))  # which must not reach the copy
        reply.feed(token, chunk)
    reply.finish(said[-1])
    assert ([chunk.text for chunk in said], reply.stopped) == (released, stopped)


def test_a_control_token_stops_the_answer_and_not_the_reasoning():
    pieces = ["<think>a", 0, "b</th", 0, "ink>c", 0, "d"]
    reply, tokens = with_markers(pieces, ["<|start|>"], ReasoningSplitter(TAGS, ""))
    said = Chunk(0, "", [])
    for token in tokens:
        reply.feed(token, said)
    assert (said.reasoning, said.text, reply.stopped) == ("ab", "c", "<|start|>")
