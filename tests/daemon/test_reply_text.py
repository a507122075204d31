import random

import pytest

from laneway_daemon.text.reply import ReplyText


def stream(pieces, stops=()):
    """What each piece releases, and then what the end does."""
    reply, released = ReplyText(pieces, stops), []
    for token in range(len(pieces)):
        if not reply.stopped:
            released.append(reply.feed(token))
    return [*released, reply.finish()], reply.stopped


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
