"""A model is found in an Ollama store and read in place, or refused with the cause and the cure."""

import json
import os
import re
from pathlib import Path

import pytest

from laneway_abi.model_spec import SamplingDefaults
from laneway_abi.preset import Preset
from laneway_abi.protocol.requests import Message
from laneway_engine.checkpoint.gguf.container import GgufFile, TensorInfo
from laneway_engine.checkpoint.ollama import store as stores
from laneway_engine.checkpoint.ollama.model import locate_ollama
from laneway_engine.contract import LoadError
from tests.support.ollama_store import OllamaStore

JINJA = "{% for m in messages %}{{ m.content }}{% endfor %}"
LLAMA3_TOKENS = [""] * 128009 + ["<|eot_id|>"]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "chosen"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(stores, "SERVICE_ROOT", tmp_path / "service")
    return OllamaStore(tmp_path / "chosen")


def header(architecture="llama", metadata=None, tensors=None, jinja=None) -> GgufFile:
    """Return a GGUF's header with this metadata, and with tensors of these shapes by name."""
    metadata = {"general.architecture": architecture} | (metadata or {})
    metadata |= {"tokenizer.chat_template": jinja} if jinja else {}
    infos = {
        name: TensorInfo("F16", shape, Path(), 0, 0) for name, shape in (tensors or {}).items()
    }
    return GgufFile([], metadata, infos, {})


def weights_of(name: str) -> list[bytes]:
    return [path.read_bytes() for path in locate_ollama(name).weights]


def preset_of(store, gguf=None, **layers) -> Preset:
    store.add("m", b"weights", **layers)
    return locate_ollama("m").preset(gguf or header())


@pytest.mark.parametrize(
    ("name", "filed"),
    [
        ("tiny", "tiny/latest"),
        ("Tiny.2:1B-q4_k_m", "tiny.2/1b-q4_K_M"),
        ("library/tiny:1b", "tiny/1b"),
        ("ollama.com/library/tiny", "tiny/latest"),
        ("ann/tiny", "registry.ollama.ai/ann/tiny/latest"),
        ("https://hf.co/Ann/Tiny-GGUF:q8_0", "hf.co/Ann/Tiny-GGUF/Q8_0"),
        ("localhost:5000/ann/tiny", "localhost:5000/ann/tiny/latest"),
    ],
)
def test_a_name_is_completed_and_matched_as_ollama_does(store, name, filed):
    store.add("tiny/other", b"another")
    store.add(filed, b"wanted")
    assert weights_of(name) == [b"wanted"]


def test_the_exact_letter_case_is_preferred(store):
    store.add("TINY", b"upper")
    store.add("tiny", b"lower")
    assert (weights_of("tiny"), weights_of("TINY")) == ([b"lower"], [b"upper"])


@pytest.mark.parametrize("name", ["", "..", "../x", "a/../b", "a:..", "/etc", "a:", "a b", "a\n"])
def test_a_name_that_is_invalid_or_would_leave_the_store_is_refused(store, name):
    with pytest.raises(LoadError, match="is not the name of an Ollama model"):
        locate_ollama(name)


def test_the_chosen_store_comes_before_the_users_and_then_the_services(store, tmp_path):
    users, services = (
        OllamaStore(tmp_path / "home/.ollama/models"),
        OllamaStore(stores.SERVICE_ROOT),
    )
    for each, content in ((services, b"service"), (users, b"user"), (store, b"chosen")):
        each.add("tiny", content)
        assert weights_of("tiny") == [content]


def test_a_store_that_may_not_be_read_is_reported_with_the_cure(store, monkeypatch):
    def refuse(folder):  # a file's mode would not stop root
        raise PermissionError(13, "Permission denied", str(folder))

    monkeypatch.setattr(Path, "iterdir", refuse)
    with pytest.raises(LoadError, match=rf"may not read {store.root}.*usermod -aG ollama"):
        locate_ollama("tiny")


def test_a_missing_model_is_reported_with_its_other_tags_first(store):
    for name in ("tiny:1b", "big", "hf.co/Ann/R/Q8_0"):
        store.add(name, b"weights")
    store.link("big", store.manifest(b"weights"))
    listed = "These are there: tiny:1b, big:latest, hf.co/Ann/R:Q8_0. Run `ollama pull tiny:latest`"
    with pytest.raises(LoadError, match=re.escape(listed)):
        locate_ollama("tiny")


def test_a_link_in_the_newer_tree_beats_the_older_tree(store):
    store.add("tiny", b"old")
    store.link("tiny", store.manifest(b"new"))
    assert weights_of("tiny") == [b"new"]


def test_a_list_gives_the_best_variant_that_was_pulled(store):
    variants = {
        "mlx": store.manifest([], tensor=b"tensor"),
        "ggml": store.manifest(b"ggml"),
        "llamacpp": store.manifest(b"llamacpp"),
    }
    listing = store.listing(**variants)
    store.link("tiny", listing)
    assert weights_of("tiny") == [b"llamacpp"]
    store.path_of(variants["llamacpp"]["layers"][0]).unlink()
    assert weights_of("tiny") == [b"ggml"]
    store.path_of(listing["manifests"][1]).unlink()
    with pytest.raises(LoadError, match="MLX"):
        locate_ollama("tiny")
    store.path_of(listing["manifests"][0]).unlink()
    with pytest.raises(LoadError, match="none of the variants"):
        locate_ollama("tiny")


def test_split_weights_keep_their_order_and_harmless_layers_are_passed_over(store):
    store.add("tiny", [b"one", b"two"], projector=b"eyes", draft=b"small", license="MIT")
    assert weights_of("tiny") == [b"one", b"two"]


@pytest.mark.parametrize(
    ("weights", "layers", "reason"),
    [
        ([], {"config": {"remote_host": "https://ollama.com"}}, "cloud model.*search=tiny"),
        ([], {"tensor": b"tensor"}, "separate tensors.*search=tiny"),
        (b"weights", {"adapter": b"lora"}, "has an ADAPTER.*Merge"),
        (b"weights", {"steering": b"vector"}, "unknown kind 'steering'"),
        ([], {"system": "Hello"}, "no layer of weights"),
    ],
)
def test_a_model_that_is_not_one_plain_gguf_is_refused(store, weights, layers, reason):
    store.add("tiny", weights, **layers)
    with pytest.raises(LoadError, match=reason):
        locate_ollama("tiny")


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model", Path.unlink, "lacks .*sha256-"),
        ("model", lambda path: path.write_bytes(b"wei"), "has 3 bytes, but its manifest says 7"),
        ("model", replace_with_pipe, "is not a file"),
        ("system", Path.unlink, "lacks .*sha256-"),
        ("system", lambda path: path.write_bytes(b"Jello"), "do not match its digest"),
        ("system", lambda path: os.truncate(path, 1 << 40), "the limit is"),
        ("manifest", lambda path: path.write_text('{"layers": ['), "is not valid"),
        ("manifest", lambda path: path.write_text('{"x":' + "[" * 100_000), "is not valid"),
        ("manifest", replace_with_pipe, "is not a file"),
    ],
)
def test_damage_is_named_with_the_command_that_mends_it(store, file, damage, cause):
    path = store.add("tiny", b"weights", system="Hello")
    model, system = map(store.path_of, json.loads(path.read_text())["layers"])
    damage({"manifest": path, "model": model, "system": system}[file])
    with pytest.raises(LoadError, match=f"{cause}.*`ollama pull tiny:latest`"):
        locate_ollama("tiny")


def test_a_digest_that_would_leave_the_store_is_refused(store):
    (store.root.parent / "outside").write_bytes(b"weights")
    manifest = store.manifest(b"weights")
    manifest["layers"][0]["digest"] = "../../outside"
    store.link("tiny", manifest)
    with pytest.raises(LoadError, match="is not a SHA-256 digest"):
        locate_ollama("tiny")


def test_a_modelfiles_lines_become_the_preset_and_the_store_is_unchanged(store):
    parameters = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "seed": 0}
    parameters |= {"repeat_penalty": 1.1, "repeat_last_n": -1, "presence_penalty": 1.5}
    parameters |= {"frequency_penalty": 0.5, "stop": ["A", "", "B", "A"], "num_predict": 9}
    parameters |= {"num_ctx": 8192, "num_gpu": 99, "mirostat": 0, "typical_p": 1.0}
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    store.add("tiny", b"weights", system="Be brief.", params=parameters, messages=turns)
    before = store.snapshot()
    assert locate_ollama("tiny").preset(header("llama", {"llama.context_length": 4096})) == Preset(
        system="Be brief.",
        messages=(Message("user", "Hi"), Message("assistant", "Ho")),
        sampling=SamplingDefaults(None, 0.6, 20, 0.95, 0.1, 1.1, 1.0, 0),
        stop=("A", "B"),
        presence_penalty=1.5,
        frequency_penalty=0.5,
        seed=0,
        max_tokens=9,
        context=4096,
    )
    assert store.snapshot() == before


def test_ollamas_ways_of_saying_off_are_understood(store):
    unset = {"seed": -1, "num_predict": -2, "num_ctx": 0, "stop": None}
    assert preset_of(store, params=unset) == Preset()
    off = {"top_k": -1, "repeat_penalty": 1.3, "presence_penalty": 1, "repeat_last_n": 0}
    expected = SamplingDefaults(top_k=0, repetition_penalty=1)
    assert preset_of(store, params=off) == Preset(sampling=expected)


@pytest.mark.parametrize(("stated", "window"), [({}, 64), ({"repeat_last_n": 9}, 9)])
def test_a_penalty_has_ollamas_window(store, stated, window):
    preset = preset_of(store, params={"repeat_penalty": 1.1} | stated)
    assert (preset.sampling.penalty_window, preset.warnings) == (window, ())


@pytest.mark.parametrize("parameters", [{"mirostat": 2}, {"tfs_z": 0.9}, {"novel": 1}])
def test_a_parameter_that_is_not_applied_as_given_gets_a_warning(store, parameters):
    (warning,) = preset_of(store, params=parameters).warnings
    assert next(iter(parameters)) in warning


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"params": {"temperature": "hot"}}, "parameter temperature"),
        ({"params": {"top_k": 2.5}}, "parameter top_k"),
        ({"params": {"stop": list("abcdefghijklmnopq")}}, "17 stop strings"),
        ({"params": [1]}, "params layer"),
        ({"messages": [{"role": "narrator"}]}, "messages layer"),
        ({"system": b"\xff"}, "system layer is not UTF-8"),
    ],
)
def test_a_layer_that_is_not_valid_is_refused_by_name(store, layers, cause):
    with pytest.raises(LoadError, match=cause):
        preset_of(store, **layers)


def test_a_template_replaces_the_ggufs_even_if_that_has_more_features(store):
    gguf = header(jinja=JINJA + "{{ tools }}</think>")
    preset = preset_of(store, gguf, template="Arr! {{ .Prompt }}")
    assert "Arr! " in preset.chat_template
    assert "<think>" in preset.chat_template  # so that reasoning is still separated
    assert preset_of(store, gguf) == Preset()


@pytest.mark.parametrize(
    ("name", "layers", "jinja", "warning"),
    [
        ("hf.co/a/b/c", {"template": "Q: {{ .Prompt }}"}, "{{ tools }}", "lacks tools"),
        ("hf.co/a/b/c", {"template": "Q: {{ .Prompt }}"}, "</think>", "lacks reasoning"),
        ("hf.co/a/b/c", {"template": "{{ html .Prompt }}"}, JINJA, "`html`"),
        ("x.io/a/b/c", {"template": "{{ .Prompt }}"}, "{{ tools }}", "lacks tools"),
        ("x.io/a/b/c", {"template": "Q:", "config": {"renderer": "lfm2"}}, JINJA, "'lfm2'"),
    ],
)
def test_the_ggufs_template_is_kept_only_with_a_warning(store, name, layers, jinja, warning):
    store.add(name, b"weights", **layers)
    preset = locate_ollama(":".join(name.rsplit("/", 1))).preset(header(jinja=jinja))
    assert preset.chat_template is None
    assert warning in preset.warnings[0]


def test_a_template_with_no_translation_is_refused_with_the_blob_to_serve(store):
    with pytest.raises(LoadError, match=r"uses `html`.*own template: .*blobs/sha256-"):
        preset_of(store, header(jinja=JINJA), template="{{ html .Prompt }}")


def test_a_renderer_without_a_jinja_template_is_refused_with_a_hub_name(store):
    gguf = header("qwen35", tensors={"all": (9_600_000, 1000)})
    with pytest.raises(LoadError, match=r"renderer 'qwen3.5'.*--model unsloth/Qwen3.5-9B-GGUF:Q4"):
        preset_of(store, gguf, template="{{ .Prompt }}", config={"renderer": "qwen3.5"})


BPE = {"tokenizer.ggml.model": "gpt2"}
LLAMA3 = BPE | {"tokenizer.ggml.tokens": LLAMA3_TOKENS}
GEMMA3 = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6, "tokenizer.ggml.tokens": ["a", "b"]}


@pytest.mark.parametrize(
    ("gguf", "message"),
    [
        (header("gptoss", tensors={"all": (21_000_000, 1000)}), "gptoss.*gpt-oss-20b-GGUF:MXFP4"),
        (header("gptoss", tensors={"all": (1000, 1000)}), "gptoss.*search=tiny"),
        (header("gemma3", GEMMA3, {"v.all": (4_300_000, 1000)}), "encoder.*gemma-3-4b-it-GGUF"),
        (header("gemma3"), "lacks the setting gemma3.attention.layer_norm_rms_epsilon"),
        (header("gemma3", GEMMA3 | {"gemma3.rope.global.freq_base": 1e6}), "only Ollama reads"),
        (header("gemma3", GEMMA3, {"token_embd.weight": (1, 32)}), "more tokens"),
        (header("gemma4", {"tokenizer.ggml.model": "llama"}), "labelled as SentencePiece"),
        (header("gemma2", {"tokenizer.ggml.model": "llama"}), "add_space_prefix"),
        (header("lfm2", tensors={"output_norm.weight": (32,)}), "'output_norm.weight'"),
        (header("qwen3next", tensors={"blk.0.ssm_dt": (32,)}), "'blk.0.ssm_dt'"),
        (header("qwen35", tensors={"mtp.fc.weight": (32,)}), "'mtp.fc.weight'"),
        (header("qwen2", BPE), "no pre-tokenizer"),
        (
            header("llama", LLAMA3 | {"tokenizer.ggml.pre": "default"}, {"all": (8_000_000, 1000)}),
            "no pre-tokenizer.*Meta-Llama-3-8B",
        ),
    ],
)
def test_a_gguf_in_ollamas_own_format_is_kept_from_llama_cpp(store, gguf, message):
    store.add("tiny", b"weights")
    with pytest.raises(LoadError, match=message):
        locate_ollama("tiny").check_for_llama_cpp(gguf)


@pytest.mark.parametrize(
    "gguf",
    [
        header(
            "llama", LLAMA3 | {"tokenizer.ggml.pre": "llama-bpe"}, {"output_norm.weight": (32,)}
        ),
        header("llama", {"tokenizer.ggml.model": "llama"}, {"blk.0.attn_v.weight": (32, 32)}),
        header("gemma3", GEMMA3, {"token_embd.weight": (2, 32)}),
        header("qwen35", tensors={"blk.0.ssm_dt.bias": (32,), "blk.0.attn_gate.weight": (32, 32)}),
    ],
)
def test_a_gguf_in_llama_cpps_format_is_let_through(store, gguf):
    store.add("tiny", b"weights")
    assert locate_ollama("tiny").check_for_llama_cpp(gguf) is None
