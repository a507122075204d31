"""What a checkpoint says about generating: its sampling defaults and its special tokens."""

from types import SimpleNamespace

import pytest

from laneway_abi.errors import Unavailable
from laneway_abi.model_spec import SamplingDefaults
from laneway_abi.preset import Preset
from laneway_abi.protocol.options import MAX_STAGES, Options
from laneway_abi.protocol.requests import Message, Ticket
from laneway_daemon.serving.admission import lane_settings
from laneway_daemon.text.codec import Codec
from laneway_daemon.text.files import TextFiles
from laneway_daemon.text.tokenizer import TokenizerJsonVocabulary
from tests.support import tiny


def text_files(folder):
    return TextFiles(folder, {path.name: path.read_bytes() for path in folder.iterdir()})


def conventions(folder, **settings):
    tiny.write_json(tiny.write_text_files(folder) / "generation_config.json", settings)
    return text_files(folder).conventions


@pytest.fixture
def gguf_vocabulary(ggufs, tmp_path):
    """Return a function that loads the tiny vocabulary from a GGUF with some more metadata."""
    from laneway_daemon.text.gguf import GgufVocabulary

    def load(metadata, template=tiny.TEMPLATE):
        path = tmp_path / f"{len(list(tmp_path.glob('*.gguf')))}.gguf"
        writer = ggufs.gguf.GGUFWriter(path, "llama")
        ggufs.add_tokenizer(writer, tiny.write_text_files(tmp_path, template), 301)
        for key, value in metadata.items():
            writer.add_key_value(key, value, ggufs.gguf.GGUFValueType.get_type(value))
        ggufs.finish(writer, {})
        return GgufVocabulary([str(path)])

    return load


@pytest.mark.parametrize(
    ("name", "stated", "meant"),
    [
        ("top_k", -1, 0),
        ("top_k", None, None),
        ("top_k", False, None),
        ("top_k", 40.0, 40),
        ("top_k", "40", 40),
        ("top_k", 1e30, 0),
        ("top_p", 1.5, 1),
        ("top_p", -1, 1),
        ("top_p", 0, 0),
        ("top_p", float("nan"), None),
        ("min_p", -1, 0),
        ("repetition_penalty", 0, 1),
        ("repetition_penalty", -1.0, 1),
        ("temperature", -1, 0),
        ("temperature", 1000, 100),
        ("do_sample", 1, True),
        ("do_sample", "false", False),
    ],
)
def test_an_odd_default_is_read_as_it_was_meant(tmp_path, name, stated, meant):
    assert conventions(tmp_path, **{name: stated}).defaults == SamplingDefaults(**{name: meant})


@pytest.mark.parametrize(
    ("stated", "tokens"), [([7, None, 8.0, -1], {7, 8}), (7.0, {7}), (None, set()), (-1, set())]
)
def test_a_list_of_ids_may_have_gaps(tmp_path, stated, tokens):
    assert conventions(tmp_path, eos_token_id=stated).eos_tokens == tokens


@pytest.mark.parametrize(
    "setting", [{"top_k": "many"}, {"top_p": []}, {"do_sample": 0.5}, {"eos_token_id": ["</s>"]}]
)
def test_a_setting_that_means_nothing_is_named(tmp_path, setting):
    with pytest.raises(Unavailable, match=f"generation settings in .* {next(iter(setting))}: "):
        conventions(tmp_path, **setting)


@pytest.mark.gguf
def test_a_ggufs_odd_defaults_are_read_alike(gguf_vocabulary):
    stated = {"top_k": -1, "top_p": 2.0, "temp": 0.5, "penalty_repeat": 0.0}
    vocabulary = gguf_vocabulary({f"general.sampling.{key}": v for key, v in stated.items()})
    assert vocabulary.conventions.defaults == SamplingDefaults(None, 0.5, 0, 1, None, 1)


@pytest.mark.gguf
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", "\n<s>", "<s>{{ bos_token }}"])
def test_a_ggufs_chat_has_exactly_one_bos_if_it_asks_for_one(gguf_vocabulary, opening):
    template = opening + "[{{ messages[0].content }}]"
    vocabulary = gguf_vocabulary({"tokenizer.ggml.add_bos_token": True}, template)
    for content in ("hello", "<s>hello"):  # a quoted marker takes another way to the tokenizer
        tokens, text = Codec(vocabulary).encode_chat([Message("user", content)])
        assert (tokens[0], tokens.count(1), text) == (1, 1, f"<s>[{content}]")


@pytest.mark.gguf
def test_a_gguf_that_asks_for_no_bos_gets_only_its_templates(gguf_vocabulary):
    for template, count in (("a", 0), ("<s>a", 1)):
        none, one = (
            gguf_vocabulary({"tokenizer.ggml.add_bos_token": wanted}, template)
            for wanted in (False, True)
        )
        assert Codec(none).encode_chat([Message("user", "b")])[0].count(1) == count
        assert none.conventions.fingerprint != one.conventions.fingerprint


def test_a_folders_chat_gets_only_its_templates_bos_as_in_transformers(tmp_path):
    codec = Codec(TokenizerJsonVocabulary(text_files(tiny.write_text_files(tmp_path, "a"))))
    assert 1 not in codec.encode_chat([Message("user", "b")])[0]


def test_a_suppressed_token_is_never_drawn(daemons, tmp_path):
    allowed = {70, 71}
    suppressed = [token for token in range(400) if token not in allowed]  # some beyond the model
    tiny.write_checkpoint(tmp_path)
    tiny.write_json(tmp_path / "generation_config.json", {"suppress_tokens": suppressed})
    with daemons.start(model=tmp_path).connect() as client:
        for options in (
            {"temperature": 100},
            {"temperature": 0, "logit_bias": {5: 1e9}},
            {"samplers": []},
            {"samplers": [{"type": "top_k", "k": 1}] * MAX_STAGES},
        ):
            tokens = client.generate("hello", max_tokens=20, **options).result().tokens
            assert (len(tokens), set(tokens) - allowed) == (20, set())


def test_a_model_that_suppresses_nothing_gets_no_stage_for_it():
    model = SimpleNamespace(sampling=SamplingDefaults(), suppressed_tokens=[], eos_tokens=[])
    model.vocabulary_size, model.preset, ticket = 9, Preset(), Ticket("", [1], 1, 0, 1)
    for options in (Options(temperature=1), Options(samplers=[])):
        assert lane_settings(ticket, options, model, None).chain == []


@pytest.mark.gguf
def test_a_ggufs_suppressed_tokens_are_read_and_change_its_fingerprint(gguf_vocabulary):
    none, some = (
        Codec(gguf_vocabulary(metadata)).info()
        for metadata in ({}, {"tokenizer.ggml.suppress_tokens": [9, 7, 5000]})
    )
    assert (none.suppressed_tokens, some.suppressed_tokens) == ([], [7, 9])
    assert none.fingerprint != some.fingerprint
