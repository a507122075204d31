"""What a checkpoint says about generating: its sampling defaults and its special tokens."""

import pytest

from laneway_abi.errors import Unavailable
from laneway_abi.model_spec import SamplingDefaults
from laneway_daemon.text.files import TextFiles
from tests.support import tiny


def conventions(folder, **settings):
    tiny.write_json(tiny.write_text_files(folder) / "generation_config.json", settings)
    return TextFiles(
        folder, {path.name: path.read_bytes() for path in folder.iterdir()}
    ).conventions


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
        return GgufVocabulary(str(path))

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
