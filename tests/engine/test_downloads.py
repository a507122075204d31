"""Which file and which commit of a repository is served, against a stand-in for the hub."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

import laneway
from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import PACKER_COMMAND, Folders, Prepare, read_packer_output
from laneway_engine.checkpoint.gguf.files import _choose_file
from tests.support import embedders, tiny
from tests.support.daemons import LANEWAY, clean_environment
from tests.support.hub import serve_hub

REPOSITORY = "some/model"


def engine_for(model):
    """The quants here are only a few bytes, which the packer would find damaged if it read them."""
    return "llama.cpp" if ":" in model else "auto"


class Computer:
    """A user's caches, and the programs that fill them."""

    def __init__(self, folder, url):
        self.cache_dir, self.hub_cache = folder / "cache", folder / "hub"
        self._variables = {"HF_ENDPOINT": url, "HF_HUB_CACHE": self.hub_cache, "HF_HOME": folder}
        self._variables |= {
            "LANEWAY_STATE_DIR": folder / "state",
            "LANEWAY_SOCKET": folder / "none",
        }

    def _run(self, *command, stdin=b""):
        environment = clean_environment(**self._variables)
        return subprocess.run(command, input=stdin, env=environment, capture_output=True)

    def pack(self, model=REPOSITORY):
        task = Prepare(Folders(str(self.cache_dir)), ModelSpec(model, model, engine_for(model)))
        done = self._run(*PACKER_COMMAND, stdin=msgspec.json.encode(task))
        return read_packer_output(done.returncode, done.stdout)

    def start(self, model=REPOSITORY):
        """Run the packer as a daemon does. Give what the GGUF, or the folder's template, holds."""
        packed = self.pack(model)
        if packed.folder:
            return Path(packed.folder, "chat_template.jinja").read_bytes()
        return Path(packed.weights_files[0]).read_bytes().removeprefix(b"GGUF")

    def pull(self, model=REPOSITORY):
        return self._run(
            LANEWAY, "pull", model, f"--cache-dir={self.cache_dir}", f"--engine={engine_for(model)}"
        )

    def download(self, pattern, revision="main"):
        """Download as another program would, and as release 0.1.0 did."""
        call = f"snapshot_download({REPOSITORY!r}, allow_patterns={pattern!r}, {revision=})"
        self._run(sys.executable, "-c", f"import huggingface_hub as h; h.{call}").check_returncode()


def checkpoint(folder, mark):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return files | {"chat_template.jinja": mark}


def quants(mark, *names):
    return {f"m-{name}.gguf": b"GGUF" + mark + name.encode() for name in names}


@pytest.mark.parametrize(
    ("quant", "names", "chosen"),
    [
        ("Q8_0", ["eagle3-m-Q8_0", "a-long-name-Q8_0"], "a-long-name-Q8_0"),
        ("Q8_0", ["mtp-m-Q8_0", "dflash-m-Q8_0", "dspark-m-Q8_0", "m-Q4_0"], None),
        ("F16", ["mmproj-F16", "m.mmproj-f16", "imatrix-F16", "heads/MTP-m-F16"], None),
        ("Q8_0", ["m-eagle3-Q8_0", "MTP/m-Q8_0", "m-Q4_0"], None),
        ("Q8_0", ["m-MTP-Q8_0", "m-MTP-Q4_0"], "m-MTP-Q8_0"),  # whole models, with their heads
        ("mtp-Q8_0", ["m-mtp-Q8_0", "m-Q8_0"], "m-mtp-Q8_0"),
        ("Q4_0", ["m-imatrix-Q4_0", "m-Q8_0"], "m-imatrix-Q4_0"),
        ("Q4_K_M", ["m-UD-Q4_K_M", "Q4_K_M/m-Q4_K_M-00001-of-00002"], "Q4_K_M/m-Q4_K_M-00001"),
        ("Q4_K_M", ["m-UD-Q4_K_M", "m-Q8_0"], "m-UD-Q4_K_M"),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M", "m-Q4_K_M"], "m-UD-Q4_K_M"),
        ("Q4_K", ["m-Q4_K_M"], None),
        ("MXFP4", ["m-MXFP4_MOE", "m-Q8_0"], "m-MXFP4_MOE"),
        ("MXFP4_MOE", ["m-mxfp4-00001-of-00003"], "m-mxfp4-00001"),
        ("mxfp4_moe", ["m-MXFP4", "m-MXFP4_MOE"], "m-MXFP4_MOE"),
    ],
)
def test_a_quant_names_a_whole_model_of_that_type(quant, names, chosen):
    found = _choose_file([f"{name}.gguf" for name in names], quant)
    assert (found and found.removesuffix(".gguf").partition("-of-")[0]) == chosen


def test_a_checkpoint_downloads_from_a_mirror_that_cannot_list_a_commit(tiny_model, tmp_path):
    with serve_hub(checkpoint(tiny_model, b"first"), lists_trees=False) as (url, _):
        assert Computer(tmp_path, url).start() == b"first"


@pytest.mark.long
def test_a_checkpoint_keeps_its_commit_until_it_is_pulled(tiny_model, tmp_path):
    with serve_hub(files := checkpoint(tiny_model, b"first")) as (url, _):
        computer = Computer(tmp_path, url)
        assert computer.start() == b"first"
        files |= checkpoint(tiny_model, b"second")
        computer.download("*")
        assert computer.start() == b"first"
        files |= checkpoint(tiny_model, b"third")
        assert computer.pull().returncode == 0
        files["model.safetensors"] = b"damaged"
        assert b"is damaged" in computer.pull().stderr
    assert computer.start() == b"third"
    offline = computer.pull()
    assert (offline.returncode, b"did not answer" in offline.stderr) == (0, True)


@pytest.mark.long
@pytest.mark.parametrize("trouble", ["none", "damaged", "another version", "cannot be written"])
def test_a_checkpoint_with_no_usable_record_starts_offline(tiny_model, tmp_path, trouble):
    with serve_hub(files := checkpoint(tiny_model, b"first")) as (url, _):
        computer = Computer(tmp_path, url)
        computer.download("*")
        files |= checkpoint(tiny_model, b"a branch")
        computer.download("*", revision="branch")
        files |= checkpoint(tiny_model, b"second")
        computer.download("config.json")
    records = computer.cache_dir / "revisions"
    if trouble != "none":
        computer.start()
        (record,) = records.glob("*.json")
        record.write_text("{" if trouble == "damaged" else '{"version": 2, "commit": 7}')
    if trouble == "cannot be written":  # even by root
        shutil.rmtree(records)
        records.touch()
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(computer.start, [REPOSITORY] * 3)) == [b"first"] * 3


@pytest.mark.long
def test_a_checkpoint_that_was_deleted_is_downloaded_again(tmp_path):
    files = checkpoint(tiny.write_checkpoint(tmp_path / "model"), b"first")
    with serve_hub(files) as (url, _):
        computer = Computer(tmp_path, url)
        computer.start()
        shutil.rmtree(computer.hub_cache)
        files["chat_template.jinja"] = b"second"
        assert computer.start() == b"second"


@pytest.mark.gguf
def test_each_quant_keeps_its_commit_until_it_is_pulled(tmp_path):
    with serve_hub(files := quants(b"old ", "Q4_0", "Q8_0")) as (url, _):
        computer = Computer(tmp_path, url)
        assert computer.start("some/model:Q4_0") == b"old Q4_0"
        files |= quants(b"new ", "Q4_0", "Q8_0")
        assert computer.start("some/model:Q8_0") == b"new Q8_0"
        computer.download("*")
        assert computer.start("some/model:q4_0") == b"old Q4_0"
        files |= quants(b"newest ", "Q4_0", "Q8_0")
        assert computer.pull("some/model:Q4_0").returncode == 0
    assert computer.start("some/model:Q4_0") == b"newest Q4_0"
    assert computer.start("some/model:Q8_0") == b"new Q8_0"


@pytest.mark.gguf
@pytest.mark.parametrize("listed", [True, False], ids=["file list cached", "files alone"])
def test_a_downloaded_variant_does_not_stand_in_for_the_plain_quant(tmp_path, listed):
    with serve_hub(quants(b"", "Q4_K_M", "UD-Q4_K_M", "UD-Q2_K_XL")) as (url, _):
        computer = Computer(tmp_path, url)
        computer.download("*UD-*")
        if not listed:
            shutil.rmtree(next(computer.hub_cache.glob("*/trees")))
        assert computer.start("some/model:Q4_K_M") == b"Q4_K_M"
    assert computer.start("some/model:UD-Q4_K_M") == b"UD-Q4_K_M"
    assert computer.start("some/model:Q2_K_XL") == b"UD-Q2_K_XL"


@pytest.mark.gguf
def test_offline_a_variant_serves_only_if_the_plain_quant_is_not_known_to_exist(tmp_path):
    with serve_hub(quants(b"", "Q4_K_M", "UD-Q4_K_M", "UD-Q2_K_XL")) as (url, _):
        computer = Computer(tmp_path, url)
        computer.download("*UD-*")
    with pytest.raises(laneway.Unavailable, match="is not on this machine"):
        computer.start("some/model:Q4_K_M")
    shutil.rmtree(next(computer.hub_cache.glob("*/trees")))
    assert computer.start("some/model:Q2_K_XL") == b"UD-Q2_K_XL"


@pytest.mark.long
@pytest.mark.parametrize(("left_out", "mode"), [("", "cls"), ("modules.json", "mean")])
def test_an_encoder_that_transformers_downloaded_gets_its_modules_too(tmp_path, left_out, mode):
    folder = embedders.FOLDER / "bert-cls"
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != left_out)
    with serve_hub({str(p.relative_to(folder)): p.read_bytes() for p in paths}) as (url, _):
        computer = Computer(tmp_path, url)
        computer.download(["config.json", "tokenizer*", "model.safetensors"])
        assert computer.pack().pooling.mode == mode
    assert computer.pack().pooling.mode == mode  # with the hub gone
