"""A GGUF's metadata becomes a tokenizer, or is refused with the cause. llama.cpp is not needed."""

import hashlib
import json
import random
import subprocess
import sys
from collections import Counter

import pytest

from laneway_abi.errors import Unavailable
from laneway_abi.processes.packer import TEXT_FILES
from laneway_abi.protocol.requests import Message
from laneway_daemon.text.codec import Codec
from laneway_engine.checkpoint.gguf import tokenizer_kind
from laneway_engine.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from laneway_engine.checkpoint.gguf.tokenizer import check_tokenizer, text_files
from laneway_engine.checkpoint.gguf.vocabulary import TokenType
from laneway_engine.contract import LoadError, Unsupported
from tests.support.tiny import SPACE
from tests.support.vocabularies import (
    ADDED,
    byte_level,
    gemma4,
    load_natively,
    mixed_texts,
    sentencepiece,
)

FEW_MERGES = [("h", "e"), ("l", "l"), ("he", "ll")]


def changed(metadata, **keys):
    """Return a copy with other tokenizer keys. A function is applied, and None removes a key."""
    result = dict(metadata)
    for name, value in keys.items():
        key = f"tokenizer.ggml.{name}"
        result[key] = value(result[key]) if callable(value) else value
    return {key: value for key, value in result.items() if value is not None}


def pieces(metadata, text):
    tokens = load_natively(metadata).encode(text, add_special=False)
    return [metadata["tokenizer.ggml.tokens"][token] for token in tokens]


@pytest.mark.parametrize("build", [byte_level, gemma4, sentencepiece])
def test_mixed_text_comes_back_from_its_tokens(build):
    metadata = build(add_space_prefix=False)
    assert text_files(metadata).keys() <= set(TEXT_FILES)
    vocabulary = load_natively(metadata)
    for text in mixed_texts(100):
        text = text.replace(SPACE, " ")
        assert vocabulary.decode(vocabulary.encode(text, add_special=False)) == text


def test_the_test_vocabulary_tells_all_the_pre_tokenizers_apart():
    names = {(k.patterns, k.ignore_merges): name for name, k in PRE_TOKENIZERS.items()}.values()
    text = "<s>".join(mixed_texts(300))
    assert len({tuple(pieces(byte_level(name), text)) for name in names}) == len(names)


def test_a_million_spaces_are_tokenized():
    metadata = byte_level("qwen2", merges=[("Ġ", "a")])
    assert pieces(metadata, " " * (10**6 + 1) + "a") == ["Ġ"] * 10**6 + ["Ġa"]


def test_sentencepiece_puts_a_space_before_the_text_and_after_each_special_token():
    vocabulary = load_natively(sentencepiece())
    tokens = vocabulary.encode("a</s> a<think>🦙", add_special=True)
    assert vocabulary.decode(tokens) == "<s> a</s>  a<think> 🦙"


def test_an_unused_token_has_no_text():
    vocabulary, token = load_natively(byte_level()), list(ADDED).index("[PAD]0")
    assert (vocabulary.token_bytes()[token], vocabulary.decode([1, token, 2])) == (b"", "<s></s>")


def test_a_token_keeps_its_bytes_though_an_added_token_has_the_same():
    metadata = byte_level(added=ADDED | {"  ": TokenType.USER_DEFINED}, merges=[("Ġ", "Ġ")])
    assert load_natively(metadata).token_bytes().count(b"  ") == 2


@pytest.mark.parametrize("opening", ["", "<s>", "\n<s>{{ bos_token }}"])
def test_a_chat_has_exactly_one_bos_if_the_file_asks_for_one(opening):
    metadata = sentencepiece() | {"tokenizer.chat_template": opening + "{{ messages[0].content }}"}
    tokens, _ = Codec(load_natively(metadata)).encode_chat([Message("user", "<s>a")])
    assert (tokens[0], tokens.count(1)) == (1, 1)


def test_fill_in_the_middle_tokens_are_kept_whether_stated_or_known_by_text():
    added = ADDED | {"<|fim_prefix|>": TokenType.NORMAL}
    files = text_files(byte_level(added=added, merges=[], fim_suf_token_id=3, middle_token_id=4))
    kept = json.loads(files["tokenizer_config.json"])["fim_token_ids"]
    assert kept == {"prefix": len(ADDED), "suffix": 3, "middle": 4}


def test_gemma4_is_known_under_the_label_that_ollama_gives_it():
    assert text_files(changed(gemma4(), model="llama", pre="gemma4")) == text_files(gemma4())


def test_a_gemma_takes_no_leading_space_unless_the_file_says_so():
    metadata = sentencepiece() | {"general.architecture": "gemma3"}
    assert pieces(metadata, "a") == ["a"]
    assert pieces(changed(metadata, add_space_prefix=True), "a") == [SPACE + "a"]


@pytest.mark.parametrize("name", [None, "default"])
def test_only_llama3s_very_tokens_may_go_without_a_pre_tokenizer(monkeypatch, name):
    metadata = byte_level(name)
    listed = "\n".join(metadata["tokenizer.ggml.tokens"]).encode()
    monkeypatch.setattr(tokenizer_kind, "_LLAMA3_SHA256", hashlib.sha256(listed).hexdigest())
    assert text_files(metadata) == text_files(byte_level("llama-bpe"))
    with pytest.raises(Unsupported, match="names no pre-tokenizer"):
        check_tokenizer(changed(metadata, tokens=lambda tokens: [*tokens[:-1], "other"]))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"pre": None}, "tokenizer.ggml.pre is missing"),
        ({"pre": "default"}, "tokenizer.ggml.pre is default"),
        ({"model": "t5"}, "tokenizer model 't5'"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme 'first'"),
        ({"model": None}, "no tokenizer"),
        ({"model": "llama"}, "without scores"),
        ({"model": "llama", "scores": [-1000.0] * 5000}, "without scores"),
    ],
)
def test_a_kind_of_tokenizer_that_is_lacking_is_named_before_packing(keys, cause):
    with pytest.raises(Unsupported, match=cause):
        check_tokenizer(changed(byte_level(merges=FEW_MERGES), **keys))


def with_last(value):
    return lambda values: [*values[:-1], value]


@pytest.mark.parametrize(
    ("keys", "kind", "cause"),
    [
        ({"tokens": None}, LoadError, "tokens is missing"),
        ({"tokens": with_last(7)}, LoadError, "tokens is not valid: Expected `str`"),
        ({"tokens": with_last("he")}, LoadError, "'he' more than once"),
        ({"tokens": with_last("a\udcff")}, Unsupported, "is not UTF-8"),
        ({"tokens": with_last("你")}, Unsupported, "'你' is not in the byte-level alphabet"),
        ({"token_type": [1, 1]}, LoadError, "token_type has 2 values for"),
        ({"merges": None}, LoadError, "merges is missing"),
        ({"merges": with_last("x y")}, Unsupported, "needs 'xy', which is no token"),
        ({"add_bos_token": "yes"}, LoadError, "add_bos_token is not valid"),
        ({"eos_token_id": [2]}, LoadError, "eos_token_id is not valid"),
    ],
)
def test_a_fault_in_a_byte_level_vocabulary_is_named(keys, kind, cause):
    with pytest.raises(LoadError, match=cause) as raised:
        text_files(changed(byte_level(merges=FEW_MERGES), **keys))
    assert raised.type is kind


@pytest.mark.parametrize(
    ("build", "keys", "cause"),
    [
        (sentencepiece, {"scores": with_last(float("nan"))}, "not a number"),
        (sentencepiece, {"scores": lambda scores: scores[:-1]}, "scores has .* values for"),
        (sentencepiece, {"tokens": with_last("a" * 10**6)}, "more than 512 characters"),
        (sentencepiece, {"tokens": with_last("a🦙")}, "needs '🦙'"),
        (sentencepiece, {"tokens": lambda t: [x.replace("0x41", "A") for x in t]}, "bytes .41"),
        (gemma4, {"bos_token_id": None}, "no bos_token_id"),
    ],
)
def test_a_fault_in_a_vocabulary_of_characters_is_named(build, keys, cause):
    with pytest.raises(LoadError, match=cause):
        text_files(changed(build(), **keys))


def test_damaged_metadata_gives_a_tokenizer_that_works_or_a_refusal():
    odd = [None, -1, 0, 3, 6, 2**40, 0.5, float("inf"), True, [], [[1]], ["a"], [1.5]]
    odd += ["", " ", "a", "a b", "\0", "\udcff", "<s>", "<0x00>", "gemma4", "llama", "gpt2"]
    optional = ["add_bos_token", "add_eos_token", "eot_token_id", "suppress_tokens", "scores"]
    keys = [f"tokenizer.ggml.{name}" for name in optional]
    keys += ["general.name", "general.sampling.temp", "tokenizer.chat_template"]
    sound = [byte_level("llama-bpe", merges=FEW_MERGES), sentencepiece()]
    rng, outcomes = random.Random(0), Counter()
    for _ in range(300):
        metadata = dict(rng.choice(sound))
        for key in rng.sample([*metadata, *keys], 2):
            value = rng.choice(odd)
            if isinstance(array := metadata.get(key), list) and array and rng.random() < 0.9:
                at = rng.randrange(rng.choice([len(array), min(len(array), 3)]))
                value = [*array[:at], *[value] * (value is not None), *array[at + 1 :]]
            metadata[key] = value
        try:
            codec = Codec(load_natively({k: v for k, v in metadata.items() if v is not None}))
        except (LoadError, Unavailable) as error:
            outcomes[type(error)] += 1
            continue
        tokens = codec.encode("hell <s>\0🦙")
        assert max(tokens) < len(metadata["tokenizer.ggml.tokens"])
        assert "hell" in codec.decode(tokens)
        codec.info()
        outcomes["works"] += 1
    assert min(outcomes[each] for each in (LoadError, Unsupported, "works")) >= 5


def test_checking_a_tokenizer_imports_no_heavy_library():
    code = (
        "import sys; from laneway_engine.checkpoint.gguf.tokenizer import check_tokenizer;"
        "check_tokenizer({'tokenizer.ggml.model': 'gpt2', 'tokenizer.ggml.pre': 'qwen2'});"
        "print(sys.modules.keys() & {'numpy', 'tokenizers'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
