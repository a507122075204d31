"""Spells out the tokens that have log-probabilities."""

from collections.abc import Callable

from laneway_abi.protocol.records import TokenLogprob
from laneway_daemon.doors.http.translation.fields import Json

Spell = Callable[[int], bytes]


def label(piece: bytes) -> str:
    """Part of a character is spelt out, so that different tokens never share a label."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def entries(scores: list[TokenLogprob], spell: Spell) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        piece = spell(token)
        return {"token": label(piece), "logprob": logprob, "bytes": list(piece)}

    def with_top(score: TokenLogprob) -> Json:
        top = [entry(*each) for each in score.top.items()]
        return entry(score.token, score.logprob) | {"top_logprobs": top}

    return list(map(with_top, scores))
