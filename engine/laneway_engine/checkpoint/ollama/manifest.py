"""A manifest lists the layers of an Ollama model, or other manifests, one for each runner."""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from laneway_engine.checkpoint.ollama.store import Store, read_small_file

_LAYER_PREFIX = "application/vnd.ollama.image."
_RUNNERS = ("llamacpp", "ggml")  # these take GGUF, and the first takes it in llama.cpp's own form

T = TypeVar("T")


class Layer(Struct, frozen=True, rename="camel"):
    """This entry of a manifest names one blob, and says what it is for."""

    media_type: str = ""
    digest: str = ""
    size: int = 0

    @property
    def kind(self) -> str:
        """Return the end of the media type, such as "model" or "template"."""
        kind = self.media_type.removeprefix(_LAYER_PREFIX).partition(";")[0]
        return "template" if kind == "prompt" else kind  # its name in early stores


class Manifest(Struct, frozen=True):
    """This describes one model. In a list, it may hold only the digest of the full manifest."""

    config: Layer | None = None
    layers: list[Layer] | None = None
    manifests: "list[Manifest] | None" = None
    runner: str = ""
    digest: str = ""


class Config(Struct, frozen=True):
    """These are the fields of a manifest's config blob that bear on how the model runs."""

    renderer: str = ""  # the name of code in Ollama that writes prompts in place of a template
    remote_host: str = ""
    remote_model: str = ""


def decode_json(data: bytes, kind: type[T], what: str) -> T:
    """Decode JSON into `kind`, or raise a ValueError that names `what` was being read."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{what} is not valid ({str(error)[:200]})") from None


def read_manifest(store: Store, path: Path) -> Manifest:
    """Read the manifest at `path`. Of a list, return the one that suits best among those pulled."""
    manifest = decode_json(read_small_file(path), Manifest, str(path))
    if not manifest.manifests:
        return manifest
    for child in sorted(manifest.manifests, key=_rank):
        if child.layers:
            return child
        if (blob := store.blob_path(child.digest)).exists():
            pulled = decode_json(store.read_blob(child.digest), Manifest, str(blob))
            if all(store.blob_path(layer.digest).exists() for layer in pulled.layers or ()):
                return pulled
    raise ValueError(f"none of the variants that {path} lists is complete")


def read_config(store: Store, manifest: Manifest) -> Config:
    """Read a manifest's config blob, or return an empty config if it names none."""
    if not (manifest.config and manifest.config.digest):
        return Config()
    return decode_json(store.read_blob(manifest.config.digest), Config, "its config")


def _rank(manifest: Manifest) -> int:
    """Return a manifest's place in the order in which those of a list are tried."""
    runner = manifest.runner.lower()
    return _RUNNERS.index(runner) if runner in _RUNNERS else len(_RUNNERS)
