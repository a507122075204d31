"""A fragment is text from the middle of a sequence, so nothing may be put before its tokens."""

import re
from functools import cached_property

from laneway_daemon.text.codec import pattern_for_any
from laneway_daemon.text.vocabulary import Vocabulary

_LEAD = "\x02"  # it merges with nothing, and takes the space that some tokenizers add


class FragmentEncoder:
    """A fragment encoder tokenizes text without the BOS or space that would open a prompt."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, text: str) -> list[int]:
        """Return the tokens that spell exactly this text. Markers become their tokens.

        Some tokenizers add a space after each special token too, so the text between special tokens
        is encoded piece by piece.
        """
        tokens: list[int] = []
        for index, part in enumerate(self._special_pattern.split(text)):
            if index % 2:
                tokens.append(self._special_tokens[part])
            elif part and self._lead_tokens:
                tokens += self._tokenize(_LEAD + part)[len(self._lead_tokens) :]
            elif part:
                tokens += self._tokenize(part)
        return tokens

    def _tokenize(self, text: str) -> list[int]:
        """Tokenize text with no BOS, but with any space that the tokenizer puts before it."""
        return self._vocabulary.encode(text, add_special=False)

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        """Return the ids of all added and control tokens, by their markers."""
        return {**self._vocabulary.added, **self._vocabulary.controls}

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        """Return a pattern that captures the marker of any added or control token."""
        return pattern_for_any(self._special_tokens)

    @cached_property
    def _lead_tokens(self) -> list[int]:
        """Return the tokens of the character that absorbs an added space, if one is added."""
        table = self._vocabulary.token_bytes()
        spelled = b"".join(table[token] for token in self._tokenize("a"))
        return [] if spelled == b"a" else self._tokenize(_LEAD)
