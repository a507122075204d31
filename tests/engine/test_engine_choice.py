"""The packer chooses a model's engine, and says why."""

import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import PACKER_COMMAND, Folders, Prepare
from laneway_abi.sources import ollama_name
from laneway_engine.checkpoint import prepare
from laneway_engine.contract import LoadError
from tests.support import tiny
from tests.support.daemons import clean_environment
from tests.support.ollama_store import OllamaStore

ADVICE = "llama.cpp needs the extra `gguf`; add it with: .* -m pip install .*llama-cpp-python"
GPU_ADVICE = "needs the extra `gguf`; .*VULKAN=on .* -m pip install --no-cache-dir .llama-cpp-py"


@pytest.fixture
def pack(tmp_path, monkeypatch):
    """Run the packer in this process, as if the extra were installed or were not."""

    def pack(source, *, extra=True, memory_bytes=0, **settings):
        monkeypatch.setattr(prepare, "find_spec", lambda name: extra)
        spec = ModelSpec("model", str(source), **settings)
        return prepare.Preparation(
            Prepare(Folders(str(tmp_path / "cache")), spec, memory_bytes)
        ).run()

    return pack


@pytest.mark.parametrize(
    "settings",
    [{}, {"engine": "native"}, {"kv": "q8", "flash_attention": "on", "micro_batch": 64}],
    ids=str,
)
def test_a_gguf_that_the_native_engine_can_run_is_packed_with_no_extra(pack, tiny_gguf, settings):
    packed = pack(tiny_gguf, extra=False, **settings)
    assert (packed.choice.engine, packed.gguf_files) == ("native", [str(tiny_gguf)])
    offset, size = packed.text_extents["tokenizer.json"]
    assert b"<0x0A>" in Path(packed.weights_files[0]).read_bytes()[offset : offset + size]


def test_a_gguf_keeps_its_own_types_whatever_weights_says(pack, tiny_gguf):
    assert pack(tiny_gguf, weights="q4") == pack(tiny_gguf, weights="bf16")


NEED_LLAMA_CPP = [
    ("recurrent_gguf", {}, "mamba"),
    ("tiny_gguf", {"gpu_layers": -1}, "--gpu-layers -1"),
    ("tiny_gguf", {"kv": "q4_0"}, "--kv q4_0"),
]


@pytest.mark.parametrize(("model", "settings", "lack"), NEED_LLAMA_CPP)
def test_what_the_native_engine_lacks_is_named_however_the_choice_ends(
    pack, request, model, settings, lack
):
    path = request.getfixturevalue(model)
    packed = pack(path, **settings)
    assert (packed.choice.engine, packed.weights_files) == ("llama.cpp", [str(path)])
    assert lack in packed.choice.reason
    advice = GPU_ADVICE if "gpu_layers" in settings else ADVICE
    with pytest.raises(LoadError, match=f"{lack}.*{advice}"):
        pack(path, extra=False, **settings)
    with pytest.raises(LoadError, match=f"{lack}.*--engine"):
        pack(path, engine="native", **settings)


def test_llama_cpp_runs_any_gguf_if_asked_to_but_never_safetensors(pack, tiny_gguf, tiny_model):
    assert pack(tiny_gguf, engine="llama.cpp").weights_files == [str(tiny_gguf)]
    with pytest.raises(LoadError, match=ADVICE):
        pack("some/model:Q4_0", engine="llama.cpp", extra=False)  # before any download
    with pytest.raises(LoadError, match="runs only GGUF files"):
        pack(tiny_model, engine="llama.cpp")


def test_llama_cpps_flags_leave_safetensors_on_the_native_engine(pack, tiny_model):
    assert pack(tiny_model, gpu_layers=1, flash_attention="on").choice.engine == "native"


def test_a_damaged_gguf_is_refused_and_not_left_to_llama_cpp(pack, tiny_gguf, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(tiny_gguf.read_bytes()[:-5000])
    with pytest.raises(LoadError, match=r"cut\.gguf is cut short"):
        pack(tmp_path / "cut.gguf")


def test_a_gguf_that_cannot_be_packed_here_is_left_to_llama_cpp(pack, tiny_gguf, tmp_path):
    (tmp_path / "cache").touch()  # which stops even root
    engine, reason = pack(tiny_gguf).choice
    assert (engine, "cannot write" in reason) == ("llama.cpp", True)


def test_a_gguf_that_fits_in_memory_only_as_it_is_goes_to_llama_cpp(pack, ggufs, tmp_path):
    folder = tiny.write_checkpoint(
        tmp_path / "model", tie_word_embeddings=True, hidden_size=3072, head_dim=16
    )
    size = (path := ggufs.write_llama(folder, folder / "m.gguf")).stat().st_size
    assert pack(path).resident_bytes > size  # the packed file pads its matrices
    engine, reason = pack(path, memory_bytes=size).choice
    assert (engine, "too large for memory" in reason) == ("llama.cpp", True)
    with pytest.raises(LoadError, match="too large for memory"):
        pack(path, memory_bytes=size - 1)


def test_a_split_gguf_is_packed_from_any_of_its_parts(pack, ggufs, tiny_gguf, tmp_path):
    ggufs.write_llama(tiny_gguf.parent, tmp_path / "m.gguf", split_max_tensors=8)
    parts = sorted(map(str, tmp_path.glob("*.gguf")))
    packed = pack(parts[1])
    assert (packed.choice.engine, packed.gguf_files, len(parts)) == ("native", parts, 3)
    assert pack(parts[2]) == packed


def test_a_file_that_is_called_like_an_ollama_model_comes_before_the_store(
    pack, tiny_gguf, tmp_path, monkeypatch
):
    store = OllamaStore(tmp_path / "store")
    store.add("x", tiny_gguf, system="Be brief.")
    monkeypatch.setenv("OLLAMA_MODELS", str(store.root))
    monkeypatch.chdir(tmp_path)
    assert pack("ollama:x").preset.system == "Be brief."
    shutil.copy(tiny_gguf, "ollama:x")
    assert pack("ollama:x").gguf_files == [str(tmp_path / "ollama:x")]


def test_a_hub_repository_of_the_owner_ollama_is_not_looked_for_in_a_store():
    assert [ollama_name(name) for name in ("ollama/x", "ollama/x:Q4_0")] == [None, None]
    assert ollama_name("ollama:hf.co/ollama/x:Q4_0") == "hf.co/ollama/x:Q4_0"


@pytest.mark.long
def test_only_the_first_start_of_a_gguf_shows_progress_or_imports_large_libraries(
    tiny_gguf, tmp_path
):
    task = msgspec.json.encode(Prepare(Folders(str(tmp_path)), ModelSpec("model", str(tiny_gguf))))
    environment = clean_environment(PYTHONPROFILEIMPORTTIME=1)
    first, second = (
        subprocess.run(
            PACKER_COMMAND, input=task, env=environment, capture_output=True, check=True
        ).stderr.decode()
        for _ in range(2)
    )
    assert ("Packing the GGUF" in first, "100%" in first, " numpy\n" in first) == (True,) * 3
    assert not [word for word in ("Packing", " numpy\n", " tokenizers\n") if word in second]
