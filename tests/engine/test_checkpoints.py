import codecs
import errno
import json
import os
import re
from dataclasses import replace
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from laneway_engine.checkpoint import integrity
from laneway_engine.checkpoint.packed import PackedWeights, content_digest
from laneway_engine.contract import LoadError
from laneway_engine.kernels.binding import KernelFamily, OpKind, runnable_families
from laneway_engine.models import graph_for
from tests.support import tiny
from tests.support.hub import locate

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path / "model")


@pytest.fixture
def digest(tmp_path):
    return lambda folder, weights="q8": (
        PackedWeights.open(tiny.pack(folder, weights, tmp_path / "cache")).digest
    )


def shard(folder):
    tensors = tiny.random_tensors(tiny.config())
    index = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(index.values()):
        save_file({name: tensors[name] for name in index if index[name] == file}, folder / file)
    tiny.write_json(folder / INDEX, {"weight_map": index})


def test_the_index_decides_whatever_else_is_in_the_folder(folder, digest):
    whole = digest(folder)
    shard(folder)
    save_file(tiny.random_tensors(tiny.config(), seed=9), folder / "model.safetensors")
    assert digest(folder) == whole


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 100), "is damaged or cut short"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "is a Git LFS pointer",
        ),
    ],
)
def test_a_bad_shard_is_named(folder, digest, damage, message):
    shard(folder)
    damage(folder / "part-1.safetensors")
    with pytest.raises(LoadError, match=f"part-1.safetensors {message}"):
        digest(folder)


def test_tied_embeddings_load_with_or_without_a_stored_head(folder, digest):
    tensors = tiny.random_tensors(tiny.config())
    tiny.write_json(folder / "config.json", tiny.config(tie_word_embeddings=True))
    with_head = digest(folder)
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert digest(folder) == with_head
    tiny.write_json(folder / "config.json", tiny.config())
    with pytest.raises(LoadError, match=r"no tensor lm_head\.weight"):
        digest(folder)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_load_like_the_same_values_in_float32(folder, digest, dtype):
    narrow = {
        name: value.astype(dtype) for name, value in tiny.random_tensors(tiny.config()).items()
    }
    save_file(narrow, folder / "model.safetensors")
    got = digest(folder)
    save_file(
        {name: value.astype(np.float32) for name, value in narrow.items()},
        folder / "model.safetensors",
    )
    assert got == digest(folder)


def test_a_config_saved_on_windows_loads(folder, digest):
    clean = digest(folder)
    text = json.dumps(tiny.config(), indent=2).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert digest(folder) == clean


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2' is not supported"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantised (GPTQ)"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised (AWQ)"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope scaling 'dynamic' is not supported"),
        ({"head_dim": 24}, "head size of 24"),
        ({"num_key_value_heads": 4}, "cannot share 4"),
        ({"intermediate_size": 100}, "100 inputs, not a multiple of 32"),
        ({"intermediate_size": 128}, "has the shape [160, 96], but config.json implies [128, 96]"),
    ],
)
def test_an_unusable_config_is_refused_with_the_cause(folder, digest, changes, message):
    tiny.write_json(folder / "config.json", tiny.config(**changes))
    with pytest.raises(LoadError, match=re.escape(message)):
        digest(folder)


def test_a_failed_conversion_leaves_nothing_in_the_cache(folder, digest, tmp_path):
    tensors = tiny.random_tensors(tiny.config())
    tensors["lm_head.weight"][5, 5] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(LoadError, match=r"lm_head\.weight holds NaN"):
        digest(folder)
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["lock"]


def test_every_spelling_of_rope_scaling_gives_the_frequencies_of_transformers(reference):
    for case in reference["rope"]:
        scaling, theta = case["scaling"], {"rope_theta": 500000.0}
        old = {("type" if key == "rope_type" else key): value for key, value in scaling.items()}
        for spelling in (
            {"rope_scaling": scaling} | theta,
            {"rope_scaling": old} | theta,
            {"rope_parameters": scaling | theta},
        ):
            ops = graph_for(tiny.config(head_dim=64, **spelling)).ops
            (frequencies,) = (op.vectors[0] for op in ops if op.kind == OpKind.ANGLES)
            np.testing.assert_allclose(frequencies, case["frequencies"], rtol=1e-6)


def test_the_cache_is_reused_until_the_checkpoint_or_the_type_changes(folder, tmp_path):
    path = tiny.pack(folder, "q8", tmp_path)
    inode = path.stat().st_ino
    assert tiny.pack(folder, "q8", tmp_path).stat().st_ino == inode
    assert tiny.pack(folder, "q4", tmp_path) != path
    tiny.write_checkpoint(folder, seed=1)
    assert (
        PackedWeights.open(tiny.pack(folder, "q8", tmp_path)).digest
        != PackedWeights.open(path).digest
    )


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:8] + b"\x63" + data[9:]]
)
def test_a_cut_cache_file_or_one_of_another_format_is_packed_again(folder, tmp_path, damage):
    path = tiny.pack(folder, "q8", tmp_path)
    good = path.read_bytes()
    path.write_bytes(damage(good))
    assert tiny.pack(folder, "q8", tmp_path).read_bytes() == good


def test_other_weights_of_the_same_size_and_time_are_packed_anew(folder, tmp_path):
    path, before = tiny.pack(folder, "q8", tmp_path), (folder / "model.safetensors").stat()
    tiny.write_checkpoint(folder, seed=1)
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tiny.pack(folder, "q8", tmp_path) != path


def flip_a_bit(path, offset):
    """Damage a file in place, and put its times back."""
    before, content = path.stat(), path.read_bytes()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([content[offset] ^ 1]), offset % len(content))
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock may be coarse
        os.utime(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_one_changed_bit_anywhere_in_a_packed_file_is_found_and_mended(folder, tmp_path, capsys):
    path = tiny.pack(folder, "q4", tmp_path)
    good, table = path.read_bytes(), PackedWeights.open(path).layout.table_offset
    rng = np.random.default_rng(0)
    offsets = [0, 8, 16, 24, 32, 63, 64, -1, *rng.integers(table, size=4)]
    for offset in [*offsets, *rng.integers(table, len(good), 12)]:
        flip_a_bit(path, offset)
        assert tiny.pack(folder, "q4", tmp_path).read_bytes() == good
        assert f"{path} is damaged" in capsys.readouterr().err


def test_an_untouched_packed_file_is_read_once_after_a_boot_and_not_again(
    folder, tmp_path, monkeypatch
):
    reads = []
    monkeypatch.setattr(
        integrity, "content_digest", lambda *a: reads.append(a) or content_digest(*a)
    )
    inode = tiny.pack(folder, "q8", tmp_path).stat().st_ino
    tiny.pack(folder, "q8", tmp_path)
    assert not reads
    (tmp_path / "boot").write_text("another boot")
    monkeypatch.setattr(integrity, "_BOOT_ID", tmp_path / "boot")
    assert [tiny.pack(folder, "q8", tmp_path).stat().st_ino for _ in range(2)] == [inode, inode]
    assert len(reads) == 1


def test_a_packed_file_that_cannot_be_read_for_now_is_kept(folder, tmp_path, monkeypatch):
    path = tiny.pack(folder, "q8", tmp_path)
    path.with_suffix(".checked").unlink()
    monkeypatch.setattr(integrity, "content_digest", Mock(side_effect=OSError(errno.ENOMEM, "No")))
    with pytest.raises(LoadError, match=f"cannot read packed weights from {path}: No"):
        tiny.pack(folder, "q8", tmp_path)
    assert path.exists()


def test_a_disk_that_takes_part_of_each_write_gets_the_whole_file(folder, tmp_path, monkeypatch):
    whole, pwrite = tiny.pack(folder, "q8", tmp_path / "first").read_bytes(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: pwrite(fd, data[:50], offset))
    assert tiny.pack(folder, "q8", tmp_path / "second").read_bytes() == whole


def test_a_name_that_is_no_checkpoint_is_refused():
    with pytest.raises(LoadError, match="there is no folder"):
        locate("./no/such/folder")


def test_a_family_that_the_cpu_lacks_is_refused():
    absent = "avx2" if "neon" in runnable_families() else "neon"
    with pytest.raises(LoadError, match=f"cannot run the {absent} kernels; it can run .*portable"):
        KernelFamily(absent)


def mend_the_norms(graph):
    """Add 1 to every norm's weights, which changes the packed values and no size."""
    graph.ops = [
        replace(op, vectors=(replace(op.vectors[0], offset=1.0),)) if op.kind == OpKind.NORM else op
        for op in graph.ops
    ]


def mend_the_scale(graph):
    """Scale the embedding, which changes the logits and no packed value."""
    graph.ops[0] = replace(graph.ops[0], scale=2.0)


def mend_the_wiring(graph):
    """Feed the head from before the last norm, which changes only what an operation reads."""
    graph.ops[-1] = replace(graph.ops[-1], inputs=graph.ops[-2].inputs)


@pytest.mark.parametrize("mend", [mend_the_norms, mend_the_scale, mend_the_wiring])
def test_a_mended_architecture_gets_new_packed_weights_and_a_new_fingerprint(
    folder, tmp_path, monkeypatch, mend
):
    def identity():
        engine = tiny.load_engine(folder, tmp_path, KernelFamily())
        return tiny.pack(folder, "q8", tmp_path), engine.info.fingerprint

    def mended_graph(config, context=None):
        mend(graph := graph_for(config, context))
        return graph

    before = identity()
    assert identity() == before
    monkeypatch.setattr("laneway_engine.checkpoint.layout.graph_for", mended_graph)
    path, fingerprint = identity()
    assert (path != before[0], fingerprint != before[1]) == (True, True)
