"""BPE needs its merges in order, which a GGUF either lists or implies by its tokens' scores."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from laneway_engine.checkpoint.gguf.vocabulary import ADDED_TYPES, GgufTokens, read_key
from laneway_engine.contract import LoadError, Unsupported

Merge = tuple[str, str]

_MAX_TOKEN_CHARACTERS = 512  # cutting a token in every way takes the square of its length


def listed_merges(metadata: Mapping[str, Any], tokens: GgufTokens) -> list[Merge]:
    """Return the merges that a GGUF lists, without those that can never apply.

    Raise LoadError if it lists none, and Unsupported if one that can apply lacks a token.
    """
    lines = read_key(metadata, "tokenizer.ggml.merges", list[str])
    if lines is None:
        raise LoadError("the GGUF's tokenizer.ggml.merges is missing")
    return _keep_possible(
        (
            (line[:space], line[space + 1 :])
            for line in dict.fromkeys(lines)  # a repeated merge keeps its first rank
            if (space := line.find(" ", 1)) > 0
        ),
        tokens.ids,
    )


def merges_from_scores(tokens: GgufTokens) -> list[Merge]:
    """Return merges with which BPE tokenizes as SentencePiece does.

    SentencePiece joins the two neighbours that make the token with the highest score, so each way
    to cut a token in two is a merge. Raise LoadError if a score is not a number, and Unsupported
    if a token is too long, or is made from a character that has no token.
    """
    texts, scores = tokens.texts, tokens.read_scores()
    if any(map(math.isnan, scores)):
        raise LoadError("the GGUF's tokenizer.ggml.scores has a value that is not a number")
    if len(longest := max(texts, key=len)) > _MAX_TOKEN_CHARACTERS:
        raise Unsupported(
            f"the token {longest[:80]!r} has more than {_MAX_TOKEN_CHARACTERS} characters"
        )
    # Runs of spaces share one score, and SentencePiece grows the leftmost. So longer goes first.
    order = sorted(
        tokens.of_types(*set(tokens.types) - set(ADDED_TYPES)),
        key=lambda token: (-scores[token], -len(texts[token])),
    )
    wholes = (texts[token] for token in order)
    return _keep_possible(
        ((text[:cut], text[cut:]) for text in wholes for cut in range(1, len(text))), tokens.ids
    )


def _keep_possible(merges: Iterable[Merge], ids: Mapping[str, int]) -> list[Merge]:
    """Return the merges that can apply, which are those that join tokens or single characters.

    Raise Unsupported if a part or the result of one is no token. llama.cpp merges texts and looks
    them up afterwards, but the library can only merge tokens.
    """
    possible = [
        (left, right)
        for left, right in merges
        if (left in ids or len(left) == 1) and (right in ids or len(right) == 1)
    ]
    for left, right in possible:
        for text in (left, right, left + right):
            if text not in ids:
                raise Unsupported(f"a merge in the GGUF needs {text[:80]!r}, which is no token")
    return possible
