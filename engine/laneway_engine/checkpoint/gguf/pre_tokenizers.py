"""A GGUF names its pre-tokenizer, which cuts text into the words that BPE then merges within.

The patterns give llama.cpp's words, even where those are not quite the words of the model's own
tokenizer.json, so that a file has the same token ids on both engines.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """This holds all that a value of `tokenizer.ggml.pre` says about a BPE tokenizer."""

    patterns: tuple[str, ...]  # each in turn cuts the words so far before and after its matches
    ignore_merges: bool = False  # a word that is a token is taken whole
    add_bos: bool = False  # for a file without `add_bos_token`


_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word may take one space or sign with it
# The atomic group changes no match. Without it, a million spaces overflow the regex's stack.
_SPACES = r"\s*[\r\n]+|(?>(?:\s{64}(?=\s\s))*)\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN35 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|"
    + _SPACES
)


def _gpt4_pattern(number: str) -> str:
    """Return GPT-4's pattern, in which a run of digits is cut into matches of `number`."""
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_pattern(number: str, ending: str = "") -> str:
    """Return GPT-4o's pattern, which also starts a word where lower case turns to upper case.

    A word may close with `ending`. As in llama.cpp, only ASCII letters have a case.
    """
    upper, lower = r"[\p{L}--a-z]", r"[\p{L}--A-Z]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = _gpt4_pattern(_THREE_DIGITS)

_NAMES = {
    PreTokenizer((_GPT2,)): (
        "gpt-2 phi-2 a.x-4.0 exaone4 gigachat granite-docling jais mellum mpt olmo trillion"
    ),
    PreTokenizer((_DIGIT, _GPT2)): ("smollm refact starcoder codeshell exaone mellum2 minerva-7b"),
    PreTokenizer((_LLAMA3,), ignore_merges=True, add_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 pixtral"
    ),
    PreTokenizer((_LLAMA3,)): "dbrx smaug-bpe",
    PreTokenizer((_gpt4_pattern(_DIGIT),)): (
        "qwen2 deepseek-r1-qwen f2llmv2 grok-2 hunyuan kormo megrez solar-open stablelm2"
    ),
    PreTokenizer((_QWEN35,)): "qwen35",
    PreTokenizer((_cased_pattern(_THREE_DIGITS, f"{_CONTRACTION}?"),)): (
        "gpt-4o kanana2 llama4 minimax-m2 talkie"
    ),
    PreTokenizer((_cased_pattern(_DIGIT),), ignore_merges=True, add_bos=True): "tekken",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)): "deepseek-coder",
}

# The pre-tokenizers of byte-level BPE, by the names that a GGUF may give.
PRE_TOKENIZERS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
