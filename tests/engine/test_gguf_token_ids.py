"""A GGUF's vocabulary is the same on the native engine as in llama.cpp."""

import itertools
import json
from dataclasses import replace

import pytest

from laneway_abi.protocol.requests import Message
from laneway_daemon.text.codec import Codec
from laneway_daemon.text.fragments import FragmentEncoder
from laneway_engine.checkpoint.gguf.container import read_gguf
from laneway_engine.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from laneway_engine.checkpoint.gguf.vocabulary import TokenType
from tests.support import tiny
from tests.support.daemons import REAL_MODEL
from tests.support.hub import locate
from tests.support.vocabularies import (
    ADDED,
    WORDS,
    byte_level,
    gemma4,
    load_natively,
    metadata_of,
    mixed_texts,
    ordinary,
    sentencepiece,
)

pytestmark = pytest.mark.gguf

TEXTS = mixed_texts(300)


@pytest.fixture
def load_both(ggufs, tmp_path):
    """Return a function that gives the native vocabulary of some metadata, and llama.cpp's."""
    from laneway_daemon.text.gguf import GgufVocabulary

    def load(metadata):
        path = tmp_path / "vocabulary.gguf"
        writer = ggufs.gguf.GGUFWriter(path, "llama")
        for key, value in metadata.items():
            if key.endswith("_token_id"):
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, ggufs.gguf.GGUFValueType.get_type(value))
        ggufs.finish(writer, {})
        return load_natively(read_gguf([path]).metadata), GgufVocabulary([str(path)])

    return load


def assert_alike(native, llama, texts=TEXTS):
    assert replace(native.conventions, fingerprint="") == replace(llama.conventions, fingerprint="")
    assert (native.controls, native.added) == (llama.controls, llama.added)
    assert native.token_bytes() == llama.token_bytes()
    controls = itertools.cycle(llama.controls.values())
    fragments = FragmentEncoder(native), FragmentEncoder(llama)
    for text, add_special in zip(texts, itertools.cycle([True, False])):
        tokens = llama.encode(text, add_special=add_special)
        assert native.encode(text, add_special=add_special) == tokens, text
        assert native.decode(tokens) == llama.decode(tokens), text
        assert fragments[0].encode(text) == fragments[1].encode(text), text
        parts = [text, next(controls), text, next(controls), next(controls)]
        assert native.encode_parts(parts, llama.controls) == llama.encode_parts(
            parts, llama.controls
        ), parts


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_gives_llama_cpps_ids(load_both, name):
    assert_alike(*load_both(byte_level(name)))
    assert_alike(*load_both(byte_level(name, merges=[("h", "e")], bos_token_id=None)), TEXTS[:2])


def test_smollm2s_vocabulary_gives_llama_cpps_ids_though_it_lacks_some_bytes(load_both):
    tokenizer = json.loads((locate(REAL_MODEL) / "tokenizer.json").read_bytes())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    types = ordinary(sorted(vocabulary, key=vocabulary.get))
    types |= {token["content"]: TokenType.CONTROL for token in tokenizer["added_tokens"]}
    texts = mixed_texts(2000, [*WORDS, "<|im_start|>", "<|im_end|>", "<\x04/"])
    assert_alike(*load_both(metadata_of("gpt2", types, pre="smollm", merges=merges)), texts)


@pytest.mark.parametrize("add_space_prefix", [None, True, False])
def test_sentencepiece_gives_llama_cpps_ids(load_both, add_space_prefix):
    assert_alike(*load_both(sentencepiece(add_space_prefix=add_space_prefix)), mixed_texts(2000))


def test_runs_of_spaces_that_are_user_defined_give_llama_cpps_ids_as_in_gemma3(load_both):
    runs = {each * size: TokenType.USER_DEFINED for each in " \n" for size in range(2, 32)}
    assert_alike(*load_both(sentencepiece(ADDED | runs, add_space_prefix=False)))


def test_phi3s_special_tokens_swallow_the_spaces_after_them_as_in_llama_cpp(load_both):
    added = ADDED | {"</s>": TokenType.USER_DEFINED, "<|endoftext|>": TokenType.CONTROL}
    native, llama = load_both(sentencepiece(added) | {"general.name": "Phi3"})
    assert_alike(native, llama, mixed_texts(1000, [*WORDS, *added]))
    assert native.decode(native.encode("<|user|>\n the", add_special=False)) == "<|user|> the"


def test_gemma4_gives_llama_cpps_ids_and_always_a_bos(load_both):
    assert_alike(*load_both(gemma4(add_bos_token=False)), mixed_texts(2000))


@pytest.mark.parametrize(
    "texts",
    [
        "<|im_end|> <|endoftext|> <|end|> <|eot_id|> <|eom_id|> <|end_of_text|> <end_of_turn>",
        "<EOT> _<EOT> [EOT] [EOS] [e~[ <end_of_utterance> <\uff5cend▁of▁sentence\uff5c>",
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>",
        "<|end|> <|calls|> <|flush|>",
        "<|end|> <|call|> <|eot|> <|ifm|im_end|>",
        "<eos> <turn|> <|tool_response> </s>",
        "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|repo_name|> <|file_sep|>",
        "<fim_prefix> <fim_suffix> <fim_middle> <fim_pad> <reponame>",
        "<PRE> <SUF> <MID> <PAD> <REPO>",
    ],
)
@pytest.mark.parametrize("kind", [TokenType.USER_DEFINED, TokenType.CONTROL])
def test_tokens_that_llama_cpp_knows_by_their_text_have_the_same_roles(load_both, texts, kind):
    added = dict.fromkeys(["<a>", "<b>", "<c>"], TokenType.CONTROL)
    added |= dict.fromkeys(texts.split(), kind)
    assert_alike(*load_both(byte_level(added=added)), mixed_texts(20, [*WORDS, *added]))


@pytest.mark.parametrize("build", [byte_level, sentencepiece])
@pytest.mark.parametrize(
    "keys",
    [
        {"add_bos_token": True, "add_eos_token": True},
        {"add_bos_token": False, "padding_token_id": 0},
        {"bos_token_id": None, "eos_token_id": None},
        {"bos_token_id": 10**6, "eos_token_id": 10**6, "padding_token_id": 10**6},
        {"eot_token_id": 3, "eom_token_id": 4, "fim_pad_token_id": 300, "fim_sep_token_id": 301},
        {"suppress_tokens": [-1, 5, 70, 10**6]},
    ],
    ids=lambda keys: "-".join(keys),
)
def test_stated_ids_and_switches_are_read_as_in_llama_cpp(load_both, build, keys):
    assert_alike(*load_both(build(**keys)), TEXTS[:20])


def test_odd_arrays_work_as_in_llama_cpp(load_both):
    metadata = byte_level(added=ADDED | {"": TokenType.NORMAL, "<x>": 0, "<y>": 77})
    merges = metadata["tokenizer.ggml.merges"]
    merges += [*reversed(merges), "", "nospace", "no token", " "]
    metadata["tokenizer.ggml.token_type"] += [3, 3]
    assert_alike(*load_both(metadata))


def test_templates_and_sampling_defaults_give_the_same_chat(load_both):
    stated = {"temp": 0.7, "top_k": 40, "top_p": 0.95, "min_p": "0.05", "penalty_repeat": -1.0}
    metadata = sentencepiece() | {f"general.sampling.{key}": v for key, v in stated.items()}
    metadata["tokenizer.chat_template"] = "\ufeff" + tiny.TEMPLATE
    metadata["tokenizer.chat_template.tool_use"] = "{{ tools }}"
    native, llama = load_both(metadata)
    assert_alike(native, llama, TEXTS[:20])
    assert native.conventions.defaults.temperature == 0.7
    for chat in ([Message("user", text)] for text in TEXTS[:50]):
        assert Codec(native).encode_chat(chat) == Codec(llama).encode_chat(chat)
