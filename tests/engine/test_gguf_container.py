"""The reader of GGUF headers, on sound files and on files that lie."""

import math
import os
import random
import struct
import subprocess
import sys
import tracemalloc

import gguf
import pytest

from laneway_engine.checkpoint.gguf import header
from laneway_engine.checkpoint.gguf.container import read_gguf
from laneway_engine.contract import LoadError, Unsupported
from tests.support import ggufs, tiny

F32, F16, Q8_0 = 0, 1, 8
UINT8, UINT32, STRING, ARRAY = 0, 4, 8, 9


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + value


def number(name, value):
    return key(name, UINT32, struct.pack("<I", value))


def array(name, kind, count, values=b""):
    return key(name, ARRAY, struct.pack("<IQ", kind, count) + values)


def tensor(name, dimensions=(8,), kind=F32, offset=0):
    count = len(dimensions)
    return string(name) + struct.pack(f"<I{count}QIQ", count, *dimensions, kind, offset)


def file_of(keys=(), tensors=(), data=0, *, version=3, alignment=32, counts=None):
    head = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    head += b"".join([*keys, *tensors])
    return head + bytes(-len(head) % alignment) + bytes(n % 251 for n in range(data))


def part(index, count, total, *names):
    keys = [number(b"split.no", index), number(b"split.count", count)]
    tensors = [tensor(name, offset=32 * n) for n, name in enumerate(names)]
    return file_of([*keys, number(b"split.tensors.count", total)], tensors, 32 * len(names))


@pytest.fixture
def read(tmp_path):
    def read_files(*contents):
        paths = [tmp_path / f"{n}.gguf" for n in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        return read_gguf(paths)

    return read_files


def test_metadata_and_tensors_are_those_that_the_gguf_package_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_READ_AHEAD", 37)  # so that strings straddle its end
    path = ggufs.write_model(tiny.write_checkpoint(tmp_path), tmp_path / "m.gguf", kind="Q8_0")
    ours, theirs = read_gguf([path]), gguf.GGUFReader(path)
    fields = {k: f.contents() for k, f in theirs.fields.items() if not k.startswith("GGUF.")}
    assert ours.metadata == fields
    assert list(ours.tensors) == [t.name for t in theirs.tensors]
    for info, t in zip(ours.tensors.values(), theirs.tensors, strict=True):
        assert (info.type, info.shape) == (t.tensor_type.name, tuple(t.shape[::-1]))
        assert ours.read(info, 0, info.size) == t.data.tobytes()


@pytest.mark.parametrize("kind", [kind for kind in gguf.GGUFValueType if kind != ARRAY])
def test_every_type_of_value_is_read_alone_and_in_an_array(tmp_path, kind):
    value = {"U": 200, "I": -100, "F": 0.5, "B": True, "S": "naïve"}[kind.name[0]]
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "a")
    writer.add_key_value("one", value, kind)
    writer.add_key_value("two", [value] * 2, gguf.GGUFValueType.ARRAY, kind)
    ggufs.finish(writer, {})
    metadata = read_gguf([tmp_path / "m.gguf"]).metadata
    assert (metadata["one"], metadata["two"]) == (value, [value] * 2)
    assert type(metadata["one"]) is type(value)


def test_a_token_that_is_not_utf8_keeps_its_bytes(read):
    (token,) = read(file_of([array(b"t", STRING, 1, string(b"a\xff"))])).metadata["t"]
    assert token.encode(errors="surrogateescape") == b"a\xff"


def test_every_ggml_type_has_the_size_that_tells_a_whole_file_from_a_cut_one(read):
    sizes = gguf.GGML_QUANT_SIZES | {gguf.GGMLQuantizationType.Q8_1: (32, 36)}  # as ggml's C has it
    for kind, (weights, size) in sizes.items():
        whole = file_of([], [tensor(b"t", (weights, 3), kind)], 3 * size)
        assert read(whole).tensors["t"].type == kind.name
        with pytest.raises(LoadError, match="cut short"):
            read(whole[:-1])


def test_a_type_from_a_newer_ggml_is_not_taken_for_damage(read):
    tensors = read(file_of([], [tensor(b"new", kind=99), tensor(b"old", offset=64)], 96)).tensors
    assert [t.type for t in tensors.values()] == ["number 99", "F32"]


@pytest.mark.parametrize(("version", "alignment"), [(2, 32), (3, 8), (3, 4096)])
def test_versions_2_and_3_are_read_with_any_alignment(read, version, alignment):
    second = math.ceil(12 / alignment) * alignment
    keys = [number(b"general.alignment", alignment)]
    tensors = [tensor(b"a", (3,)), tensor(b"b", (1,), offset=second)]
    model = read(file_of(keys, tensors, second + 4, version=version, alignment=alignment))
    assert model.read(model.tensors["b"], 1, 1) == bytes([(second + 1) % 251])


LIES = {
    "not a GGUF file: it is empty": b"",
    "not a GGUF file$": b"PK\x03\x04" + bytes(60),
    "GGML format that GGUF replaced": b"tjgg" + bytes(60),
    "version 1; 2 and 3 are supported": file_of(version=1),
    "version 4; 2 and 3 are supported": file_of(version=4),
    "big-endian": file_of(version=3 << 24),
    "claims 1,099,511,627,776 tensors": file_of(counts=(2**40, 0)),
    "1,099,511,627,776 metadata keys": file_of(counts=(0, 2**40)),
    "name of metadata key 2 of 2 claims 0 bytes": file_of([number(b"a", 1)], counts=(0, 2)),
    "name of metadata key 1 of 1 claims 1,048,576 bytes": file_of([struct.pack("<Q", 2**20)]),
    "'a' runs to byte 1,099,511,627,821": file_of([key(b"a", STRING, struct.pack("<Q", 2**40))]),
    "'a' claims 1,099,511,627,776 values": file_of([array(b"a", STRING, 2**40)]),
    "'a' runs to byte 4,000,049 of a file of 64": file_of([array(b"a", UINT32, 10**6)]),
    "'a' nests arrays": file_of([array(b"a", ARRAY, 1, struct.pack("<IQ", ARRAY, 1) * 5000)]),
    "'a' has the unknown type 13": file_of([key(b"a", 13, b"")]),
    r"key 'a\\n' twice": file_of([number(b"a\n", 1)] * 2),
    "alignment, 24, is not a power of two": file_of([number(b"general.alignment", 24)]),
    "alignment, 0, is not a power of two": file_of([number(b"general.alignment", 0)]),
    "'t' claims 5 dimensions": file_of([], [tensor(b"t", (1,) * 5)], 32),
    "its tensors need [0-9,]{50,}": file_of([], [tensor(b"t", (2**63,) * 4)], 32),
    "Q8_0 needs rows that are a multiple of 32": file_of([], [tensor(b"t", (48, 2), Q8_0)], 102),
    "tensor 't' twice": file_of([], [tensor(b"t"), tensor(b"t", offset=32)], 64),
    "'u' overlaps the data before it": file_of([], [tensor(b"t"), tensor(b"u")], 64),
    "'u' does not follow": file_of([], [tensor(b"t", (16,), F16), tensor(b"u", offset=64)], 96),
    "only part 1 of 2 of a model": part(0, 2, 2, b"t"),
}


@pytest.mark.parametrize("cause", LIES)
def test_a_file_that_lies_is_refused_with_the_cause_in_little_memory(read, cause):
    tracemalloc.start()
    try:
        with pytest.raises(LoadError, match=rf"0\.gguf.*{cause}") as refusal:
            read(LIES[cause])
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()
    assert not isinstance(refusal.value, Unsupported)


def test_a_large_file_cannot_make_its_header_pass_the_limit(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(file_of([key(b"a", STRING, struct.pack("<Q", 2**30))]))
    os.truncate(path, 2**31)
    with pytest.raises(LoadError, match="'a' runs past the limit of 134,217,728 bytes"):
        read_gguf([path])


def test_the_limit_on_values_counts_all_arrays_together(read, monkeypatch):
    monkeypatch.setattr(header, "MAX_ARRAY_VALUES", 10)
    arrays = [array(name, UINT8, 5, bytes(5)) for name in (b"a", b"b", b"c")]
    assert len(read(file_of(arrays[:2])).metadata) == 2
    with pytest.raises(LoadError, match="'c' claims 5 values"):
        read(file_of(arrays))


def test_a_file_cut_at_any_byte_says_that_it_is_cut_short(read):
    keys = [number(b"n", 1), array(b"s", STRING, 2, string(b"ab") * 2)]
    whole = file_of(keys, [tensor(b"t"), tensor(b"u", offset=32)], 64)
    for size in range(4, len(whole)):
        with pytest.raises(LoadError, match="cut short"):
            read(whole[:size])


def test_what_is_no_regular_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in ("pipe", "not a regular"), (".", "not a regular"), ("gone", "No such file"):
        with pytest.raises(LoadError, match=cause):
            read_gguf([tmp_path / name])


def test_the_parts_of_a_split_file_are_one_model(read):
    model = read(part(0, 3, 3), part(1, 3, 3, b"a", b"b"), part(2, 3, 3, b"c"))
    assert {name: t.path.stem for name, t in model.tensors.items()} == {
        "a": "1",
        "b": "1",
        "c": "2",
    }
    assert read(part(0, 0, 1, b"a")).tensors.keys() == {"a"}  # as merging the parts leaves it


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (part(0, 2, 2, b"b"), "named as part 2 of 2, but it holds part 1 of 2"),
        (part(1, 3, 2, b"b"), "named as part 2 of 2, but it holds part 2 of 3"),
        (file_of(), "named as part 2 of 2, but it holds part 1 of 1"),
        (part(1, 2, 5, b"b"), "a part of another model"),
        (part(1, 2, 2, b"a"), r"tensor 'a' that .*0\.gguf has too"),
        (part(1, 2, 2, b"b", b"c"), "they hold 3 tensors, and the first expects 2"),
        (part(1, 2, 2, b"b")[:-1], r"1\.gguf is cut short"),
    ],
    ids=range(7),
)
def test_parts_that_do_not_belong_together_are_refused(read, second, cause):
    with pytest.raises(LoadError, match=cause):
        read(part(0, 2, 2, b"a"), second)


@pytest.mark.parametrize("change", ["cut", "overwrite", "replace"])
def test_a_file_that_changes_after_its_header_was_read_gives_no_data(read, tmp_path, change):
    content = file_of([], [tensor(b"t")], 32)
    model = read(content)
    (path,) = model.paths
    if change == "cut":
        os.truncate(path, len(content) - 1)
    elif change == "overwrite":
        path.write_bytes(content[:-1] + b"x")
        os.utime(path, ns=(1, 1))  # the clock may not have ticked since the first write
    else:
        (tmp_path / "new").write_bytes(content)
        (tmp_path / "new").replace(path)
    with pytest.raises(LoadError, match="changed or replaced while it was being read"):
        model.read(model.tensors["t"], 0, 4)


def test_random_damage_gives_a_load_error_or_tensors_inside_the_file(read):
    keys = [number(b"general.alignment", 32), array(b"s", STRING, 3, string(b"abc") * 3)]
    keys += [number(b"split.count", 0), array(b"n", UINT32, 2, bytes(8))]
    whole = file_of(keys, [tensor(b"t", (32, 2), Q8_0), tensor(b"u", offset=96)], 128)
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        content = ggufs.damage(whole, len(whole) - 128, rng)
        try:
            model = read(content)
        except LoadError:
            refused += 1
        else:
            assert all(t.offset + t.size <= len(content) for t in model.tensors.values())
    assert 500 < refused < 1500


def test_opening_a_gguf_as_a_checkpoint_imports_neither_numpy_nor_tokenizers(tmp_path):
    path = ggufs.write_model(tiny.copy_architecture("llama", tmp_path / "m"), tmp_path / "m.gguf")
    script = """
import pathlib, sys
from laneway_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from laneway_engine.checkpoint.gguf.container import read_gguf
GgufCheckpoint(read_gguf([pathlib.Path(sys.argv[1])]))
print(*{"numpy", "tokenizers", "gguf"} & set(sys.modules), end="")
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == ""
