"""A GGUF names its pre-tokenizer, which cuts text into the words that BPE then merges within.

The patterns give llama.cpp's words, even where those are not quite the words of the model's own
tokenizer.json, so that a file has the same token ids on both engines. They are checked against
llama-cpp-python 0.3.38.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """This holds what llama.cpp infers from the name of a tokenizer or pre-tokenizer."""

    patterns: tuple[str, ...]  # each in turn cuts the words so far before and after its matches
    ignore_merges: bool = False  # a word that is a token is taken whole
    add_bos: bool = False  # for a file without `add_bos_token`
    default_bos: int | None = 11  # for a file without `bos_token_id`
    default_eos: int | None = 11


_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word may take one space or sign with it
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
# The atomic group changes no match. Without it, a million spaces overflow the regex's stack.
_SPACES = r"\s*[\r\n]+|(?>(?:\s{64}(?=\s\s))*)\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS, _DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff--\s]+"
_DEEPSEEK_WORD = (  # most letters that have a case
    r"\s?[\p{LC}&&\p{Age=14.0}--[\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c88\u2d00-\u2d2d"
    r"\ua790-\ua7fa\uab30-\uab68\U00010570-\U000105bc\U00016e40-\U0001df1e]]+"
)
_DEEPSEEK_SIGNS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"


def _gpt4(number: str, letter: str = r"\p{L}", signs: str = rf"{_SIGNS}[\r\n]*") -> str:
    """Return GPT-4's pattern, with the given patterns for a number, a letter and other signs."""
    return f"{_CONTRACTION}|{_LEAD}{letter}+|{number}|{signs}|{_SPACES}"


def _gpt4o(number: str, ending: str = "") -> str:
    """Return GPT-4o's pattern, which also starts a word where lower case turns to upper case.

    A word may close with `ending`. As in llama.cpp, only ASCII letters have a case.
    """
    upper, lower = r"[\p{L}\p{M}--a-z]", r"[\p{L}\p{M}--A-Z]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}|{_SIGNS}[\r\n/]*|{_SPACES}"


_LLAMA3 = _gpt4(_THREE_DIGITS)
_QWEN35 = _gpt4(_DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")

_NAMES = {
    PreTokenizer((_GPT2,)): (
        "gpt-2 phi-2 a.x-4.0 exaone4 gigachat granite-docling jais mellum mpt olmo trillion"
    ),
    PreTokenizer((_DIGIT, _GPT2)): "smollm refact starcoder codeshell exaone mellum2 minerva-7b",
    PreTokenizer((_LLAMA3,), ignore_merges=True, add_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0"
    ),
    PreTokenizer((_LLAMA3,)): "dbrx smaug-bpe",
    PreTokenizer((_LLAMA3,), default_bos=None): "chatglm-bpe",
    PreTokenizer((_LLAMA3,), ignore_merges=True, default_bos=None): "glm4 glm5",
    PreTokenizer((_THREE_DIGITS, _gpt4(_DIGITS)), ignore_merges=True): "minicpm5",
    PreTokenizer((_gpt4(_DIGIT),)): (
        "qwen2 deepseek-r1-qwen domyn-edge f2llmv2 grok-2 hunyuan kormo megrez solar-open stablelm2"
    ),
    PreTokenizer((_gpt4(_DIGIT, signs=_SIGNS),)): "seed-coder",
    PreTokenizer((_QWEN35,)): "qwen35",
    PreTokenizer((_gpt4o(_THREE_DIGITS, f"{_CONTRACTION}?"),)): (
        "gpt-4o kanana2 llama4 minimax-m2 talkie"
    ),
    PreTokenizer((_gpt4o(_DIGIT),), ignore_merges=True, add_bos=True): "tekken pixtral",
    PreTokenizer((_BLOOM,)): "bloom gpt3-finnish poro-chat",
    PreTokenizer((_BLOOM, _DIGIT)): "viking",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)): "deepseek-coder",
    PreTokenizer((r"[\r\n]", _DEEPSEEK_WORD, _DEEPSEEK_SIGNS, r"\s+$", _DEEPSEEK_CJK, _DIGITS)): (
        "deepseek-llm"
    ),
}

# The pre-tokenizers of byte-level BPE, by the names that a GGUF may give.
PRE_TOKENIZERS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# The other tokenizers have no choice of pre-tokenizer.
SENTENCEPIECE = PreTokenizer((), add_bos=True, default_bos=1, default_eos=2)
GEMMA4 = PreTokenizer((r"[^\n]+|\n+",), add_bos=True, default_bos=None, default_eos=None)
