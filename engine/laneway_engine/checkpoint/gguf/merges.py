"""BPE needs its merges in order, which a GGUF either lists or implies by its tokens' scores."""

import math
from collections.abc import Mapping
from typing import Any

from laneway_engine.checkpoint.gguf.vocabulary import GgufTokens, read_key
from laneway_engine.contract import LoadError, Unsupported

Merge = tuple[str, str]


def listed_merges(metadata: Mapping[str, Any], tokens: GgufTokens) -> list[Merge]:
    """Return the merges that a GGUF lists, without those that can never apply.

    Raise LoadError if it lists none, and Unsupported if one gives a text that is no token.
    """
    lines = read_key(metadata, "tokenizer.ggml.merges", list[str])
    if lines is None:
        raise LoadError("the GGUF's tokenizer.ggml.merges is missing")
    ids, merges = tokens.ids, []
    for line in dict.fromkeys(lines):  # a repeated merge keeps its first rank
        space = line.find(" ", 1)
        left, right = line[:space], line[space + 1 :]
        if space > 0 and left in ids and right in ids:
            if left + right not in ids:
                raise Unsupported(f"the merge {line[:80]!r} in the GGUF gives no token")
            merges.append((left, right))
    return merges


def merges_from_scores(tokens: GgufTokens) -> list[Merge]:
    """Return merges with which BPE tokenizes as SentencePiece does.

    SentencePiece joins the two neighbours that make the token with the highest score, so each way
    to cut a token in two is a merge. Raise LoadError if a score is not a number.
    """
    ids, texts, scores = tokens.ids, tokens.texts, tokens.read_scores()
    if any(map(math.isnan, scores)):
        raise LoadError("the GGUF's tokenizer.ggml.scores has a value that is not a number")
    # Runs of spaces share one score, and SentencePiece grows the leftmost. So longer goes first.
    order = sorted(range(len(texts)), key=lambda token: (-scores[token], -len(texts[token])))
    return [
        (text[:cut], text[cut:])
        for text in map(texts.__getitem__, order)
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
