"""A fragment is text from the middle of a sequence, so nothing may be put before its tokens."""

import re
from functools import cached_property

from laneway_daemon.text.codec import pattern_for_any
from laneway_daemon.text.vocabulary import Vocabulary

_LEAD = "\x02"  # it merges with nothing, and takes the space that some tokenizers add


class FragmentEncoder:
    """This tokenizes text that continues a sequence, which controllers ask for.

    It adds neither the beginning-of-sequence token nor the leading space that would open a prompt.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, text: str) -> list[int]:
        """Return the tokens that spell exactly this text, with special-token text as those tokens.

        Some tokenizers add a space after each special token too, so each stretch of text between
        special tokens is encoded separately.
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
        """Return a map from the text of each added or control token to its id."""
        return {**self._vocabulary.added, **self._vocabulary.controls}

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        """Return a regex that captures the text of any added or control token."""
        return pattern_for_any(self._special_tokens)

    @cached_property
    def _lead_tokens(self) -> list[int]:
        """Return the tokens of `_LEAD`, or [] if the tokenizer adds no space before a text.

        `encode` puts `_LEAD` before a text to absorb that space, and then cuts these tokens off.
        """
        table = self._vocabulary.token_bytes()
        spelled = b"".join(table[token] for token in self._tokenize("a"))
        return [] if spelled == b"a" else self._tokenize(_LEAD)
