"""Log-probabilities are written with their tokens' text and bytes."""

from collections.abc import Callable

from laneway_abi.protocol.records import TokenLogprob
from laneway_daemon.doors.http.translation.fields import Json

Spell = Callable[[int], bytes]


def token_label(piece: bytes) -> str:
    """Return a token's bytes as text, or as "bytes:" and hex escapes if they are not UTF-8."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def logprob_entries(scores: list[TokenLogprob], spell: Spell) -> list[Json]:
    """Return an entry for each token in OpenAI's chat format, with its `top_logprobs`.

    `spell` gives the bytes of a token id.
    """

    def describe_token(token: int, logprob: float) -> Json:
        """Return one token's text, bytes and log-probability."""
        piece = spell(token)
        return {"token": token_label(piece), "logprob": logprob, "bytes": list(piece)}

    def describe_with_rivals(score: TokenLogprob) -> Json:
        """Return a drawn token's entry, with the likeliest tokens there as its `top_logprobs`."""
        top = [describe_token(*each) for each in score.top.items()]
        return describe_token(score.token, score.logprob) | {"top_logprobs": top}

    return list(map(describe_with_rivals, scores))
