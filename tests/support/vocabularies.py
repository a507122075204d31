"""A GGUF's metadata for each kind of tokenizer, and mixed text to try it on."""

import functools
import itertools
import random
from pathlib import Path

from laneway_abi.byte_level import BYTE_LEVEL_ALPHABET
from laneway_daemon.text.files import TextFiles
from laneway_daemon.text.tokenizer import TokenizerJsonVocabulary
from laneway_engine.checkpoint.gguf.tokenizer import check_tokenizer, text_files
from laneway_engine.checkpoint.gguf.vocabulary import TokenType
from tests.support.tiny import SPACE

WORDS = [
    *["the", " the", " hello", "HTTPServer", "camelCase", "I'm", "DON'T", "we'LL", "'s", "'S"],
    *["'\u017f", "'", "def f(x):\n    return x**2", '{"a": [1, 2]}', "/\n/", "...", "$", "<", ">"],
    *["你好。", "こんにちは", "한국어", "हिन्दी", "ÉCOLE", "éÉ", "e\u0301", "\u0301", "\u01c5"],
    *["🦙", "👩\u200d👧", "\u0663\u0664", "²", "\t", "\r\n", "\n", " ", "\x0b", "\x04", SPACE],
]
UNICODE_SPACES = ["\u00a0", "\u3000", "\u2028", "\x85"]
ADDED = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    "</s>": TokenType.CONTROL,
    "<|user|>": TokenType.CONTROL,
    "<think>": TokenType.USER_DEFINED,
    "üü": TokenType.USER_DEFINED,
    "[PAD]0": TokenType.UNUSED,
}
BYTE_TOKENS = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}


def mixed_texts(count, words=(*WORDS, *UNICODE_SPACES, *ADDED), seed=0):
    """Return texts made of `words`, runs of one character, and numbers."""
    rng = random.Random(seed)

    def piece():
        run = rng.choice(" \n \t.a") * rng.choice([2, 3, 4, 5, 9, 17, rng.randrange(140)])
        number = str(rng.randrange(10 ** rng.randint(1, 8)))
        return rng.choices([rng.choice(words), run, number], [7, 2, 1])[0]

    return ["".join(piece() for _ in range(rng.randrange(12))) for _ in range(count)]


def metadata_of(model, types, **keys):
    """Return the metadata of a vocabulary, given as each token's type by its text."""
    keys = {"bos_token_id": 1, "eos_token_id": 2} | keys
    keys |= {"model": model, "tokens": list(types), "token_type": list(map(int, types.values()))}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def spell(text):
    return "".join(BYTE_LEVEL_ALPHABET[byte] for byte in text.encode())


def ordinary(texts):
    return dict.fromkeys(texts, TokenType.NORMAL)


@functools.cache
def neighbours(spelling):
    """Return every pair of characters that meet in mixed text, in a seeded order."""
    texts = map(spelling, mixed_texts(1000, [*WORDS, *UNICODE_SPACES]))
    pairs = sorted({pair for text in texts for pair in itertools.pairwise(text)})
    random.Random(0).shuffle(pairs)
    return pairs


def byte_level(pre="smollm", added=ADDED, merges=None, **keys):
    """Any two neighbouring bytes merge, so a word that is cut wrongly gets other tokens."""
    pairs = neighbours(spell) if merges is None else merges
    unmerged = [spell(" hello"), "DON"]  # only a tokenizer that ignores merges gives these
    types = added | ordinary([*BYTE_LEVEL_ALPHABET, *map("".join, pairs), *unmerged])
    return metadata_of("gpt2", types, pre=pre, merges=list(map(" ".join, pairs)), **keys)


def sentencepiece(added=ADDED, **keys):
    """Its tokens can be cut in several ways, and runs of spaces share a score, as in Llama 2."""
    texts = [word.replace(" ", SPACE) for word in WORDS if "🦙" not in word and "\n" not in word]
    parts = {
        text[at : at + size] for text in texts for at in range(len(text)) for size in range(1, 5)
    }
    pieces = sorted(parts | {"aa", "aaa", "aaaa", "aaaaa", "..", SPACE + "a", *"0123456789"})
    random.Random(0).shuffle(pieces)
    runs = [SPACE * size for size in (2, 4, 8, 5, 3, 6, 7)]
    types = added | BYTE_TOKENS | ordinary([*pieces, *runs])
    scores = [-1e9 if text in runs else -float(token) for token, text in enumerate(types)]
    return metadata_of("llama", types, **{"scores": scores} | keys)


def gemma4(added=ADDED, **keys):
    """Its merges are of characters, and some would join a newline to its neighbour."""
    pairs = [p for p in neighbours(lambda text: text.replace(" ", SPACE)) if "🦙" not in p]
    characters = sorted({character for pair in pairs for character in pair})
    types = added | BYTE_TOKENS | ordinary([*characters, *map("".join, pairs)])
    return metadata_of("gemma4", types, merges=list(map(" ".join, pairs)), **keys)


def load_natively(metadata):
    """Return the vocabulary that a text process has for a GGUF on the native engine."""
    check_tokenizer(metadata)
    return TokenizerJsonVocabulary(TextFiles(Path("model.gguf"), text_files(metadata)))
