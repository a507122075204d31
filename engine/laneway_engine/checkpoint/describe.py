"""A model is described from the files that are here, without downloading or packing anything."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from laneway_abi.infill import find_markers
from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import GGUF_CONTEXT, TEXT_FILES, Folders, ModelFacts, change_time
from laneway_abi.sources import local_path
from laneway_engine.checkpoint.cache import packed_path, stamp_files
from laneway_engine.checkpoint.folder import read_json
from laneway_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from laneway_engine.checkpoint.gguf.container import GgufFile, read_gguf
from laneway_engine.checkpoint.gguf.pooling import read_gguf_kind
from laneway_engine.checkpoint.hub.repository import HubAccess
from laneway_engine.checkpoint.layout import Layout
from laneway_engine.checkpoint.locate import ModelFiles, locate_model
from laneway_engine.checkpoint.memory_limit import MemoryLimit
from laneway_engine.checkpoint.tensors import SafetensorsCheckpoint
from laneway_engine.contract import LoadError, Unsupported

# These values of `general.file_type` name a mix of types. Any other is named by its main type.
_MIXES = {11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M"}
_MIXES |= {16: "Q5_K_S", 17: "Q5_K_M", 21: "Q2_K_S", 10: "Q2_K"}


class Inspection(NamedTuple):
    """This holds a model's facts, its files, and where its packed weights belong, if anywhere."""

    facts: ModelFacts
    files: ModelFiles
    weights: Sequence[Path]  # the files that hold its tensors
    packed: Path | None


def describe(model: ModelSpec, folders: Folders) -> ModelFacts:
    """Return a model's facts. If its files cannot be read, they hold only the reason."""
    try:
        return inspect(model, folders).facts
    except (LoadError, OSError, UnicodeError) as error:
        problem = str(error).encode(errors="replace").decode()
        return ModelFacts(problem)


def find_files(model: ModelSpec, folders: Folders) -> ModelFiles:
    """Return the files of a model that is on this machine, or raise LoadError."""
    return locate_model(model, HubAccess(folders, "never"), MemoryLimit())


def inspect(model: ModelSpec, folders: Folders) -> Inspection:
    """Read a model's configs or its GGUF's header, or raise LoadError or OSError."""
    files = find_files(model, folders)
    layout: Layout | None
    if files.folder:
        checkpoint = SafetensorsCheckpoint(files.folder)
        layout = Layout.plan(checkpoint, model.weights)
        facts, weights = _checkpoint_facts(files.folder, layout), checkpoint.files
        watched = [files.folder / name for name in TEXT_FILES] + [local_path(model.source)]
    else:
        gguf, layout, weights = read_gguf(files.gguf), None, files.gguf
        as_gguf = replace(model, source=str(weights[0]))
        if not as_gguf.needs_llama_cpp or read_gguf_kind(gguf) != "chat":
            with suppress(Unsupported):
                layout = Layout.plan(GgufCheckpoint(gguf), model.weights)
        facts, watched = _gguf_facts(gguf, layout), []
        if files.ollama:
            facts = replace(facts, preset=files.ollama.preset(gguf))
            watched.append(files.ollama.manifest_path)
    if files.repository and files.repository.record:
        watched.append(files.repository.record.path)
    statuses = [path.stat() for path in weights]
    stamps = stamp_files(weights)
    packed = packed_path(Path(folders.cache_dir), layout, stamps) if layout else None
    stored = [*weights, *([packed] if packed and packed.exists() else [])]
    contents = [[(size, sample) for _, size, _, sample in stamps], facts]
    facts = replace(
        facts,
        disk_bytes=sum(path.stat().st_size for path in stored),
        digest=hashlib.sha256(msgspec.msgpack.encode(contents)).hexdigest(),
        modified_s=max(status.st_mtime for status in statuses),
        files=list(map(str, stored)),
        depends_on={str(path): change_time(path) for path in (*weights, *watched, packed) if path},
    )
    return Inspection(facts, files, weights, packed)


def _checkpoint_facts(folder: Path, layout: Layout) -> ModelFacts:
    """Return what a safetensors checkpoint's configs say."""
    graph, tokenizer = layout.graph, (folder / "tokenizer.json").read_bytes()
    in_matrices = sum(prod(m.shape_of(m.rows, m.columns + m.bias)) for m in graph.matrices)
    return ModelFacts(
        kind=graph.pooling.kind if graph.pooling else "chat",
        format="safetensors",
        engine="native",
        quantisation=layout.weight_type,
        family=str(layout.table.config["model_type"]),
        parameters=in_matrices + sum(vector.size for vector in graph.vectors),
        context=graph.context,
        size_bytes=layout.size,
        template=_read_template(folder),
        can_infill=bool(find_markers(lambda marker: f'"{marker}"'.encode() in tokenizer)),
    )


def _read_template(folder: Path) -> str:
    """Return a checkpoint's main chat template, or "" if it has none."""
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8-sig")
    config = folder / "tokenizer_config.json"
    inline = read_json(config).get("chat_template") if config.exists() else None
    if isinstance(inline, list):
        named = (each for each in inline if isinstance(each, dict))
        inline = next((it.get("template") for it in named if it.get("name") == "default"), None)
    return inline if isinstance(inline, str) else ""


def _gguf_facts(gguf: GgufFile, layout: Layout | None) -> ModelFacts:
    """Return what a GGUF's header says. It has a `layout` if the native engine runs it."""
    family = str(gguf.metadata.get("general.architecture", ""))
    context = gguf.metadata.get(f"{family}.context_length")
    context = min(context, GGUF_CONTEXT) if isinstance(context, int) else 0
    counts: Counter[str] = Counter()
    for tensor in gguf.tensors.values():
        counts[tensor.type] += prod(tensor.shape)
    tokens = gguf.metadata.get("tokenizer.ggml.tokens")
    file_type = gguf.metadata.get("general.file_type")
    mix = _MIXES.get(file_type) if isinstance(file_type, int) else None
    return ModelFacts(
        kind=read_gguf_kind(gguf),
        format="gguf",
        engine="native" if layout else "llama.cpp",
        quantisation=mix or max(counts, key=counts.__getitem__, default=""),
        family=family,
        parameters=counts.total(),
        context=layout.graph.context if layout else context,
        size_bytes=sum(path.stat().st_size for path in gguf.paths),
        template=str(gguf.metadata.get("tokenizer.chat_template", "")),
        can_infill=isinstance(tokens, list) and bool(find_markers(tokens.__contains__)),
    )
