"""Tests build small Ollama stores with this, laid out as Ollama writes them."""

import hashlib
import json
import os
from pathlib import Path

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


class OllamaStore:
    """This writes a store under `root`. Set OLLAMA_MODELS to `root` to have it found."""

    def __init__(self, root: Path) -> None:
        self.root = root
        (root / "blobs").mkdir(parents=True, exist_ok=True)

    def add(self, name: str, weights, *, config: dict | None = None, **layers) -> Path:
        """Add a model as `MODEL/TAG` or `HOST/NAMESPACE/MODEL/TAG`, and return its manifest's path.

        `MODEL:TAG` and `MODEL` also do. See `manifest` for the other arguments.
        """
        path = self._place("manifests", "registry.ollama.ai", name)
        path.write_text(json.dumps(self.manifest(weights, config=config, **layers)))
        return path

    def link(self, name: str, manifest: dict) -> Path:
        """Add a manifest, or a list of them, to the newer tree as a link to a blob."""
        path = self._place("manifests-v2", "ollama.com", name)
        path.symlink_to(os.path.relpath(self.path_of(self.blob(manifest)), path.parent))
        return path

    def manifest(self, weights, *, config: dict | None = None, **layers) -> dict:
        """Store a model's blobs, and return its manifest.

        `weights` is a GGUF's path or bytes, or a list of a split one's. Each keyword is a layer,
        such as `system="Be brief."` or `params={"stop": ["."]}`.
        """
        parts = weights if isinstance(weights, list) else [weights]
        entries = [*(("model", part) for part in parts), *layers.items()]
        return {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.blob({"model_format": "gguf"} | (config or {}))
            | {"mediaType": "application/vnd.docker.container.image.v1+json"},
            "layers": [
                self.blob(content) | {"mediaType": f"application/vnd.ollama.image.{kind}"}
                for kind, content in entries
            ],
        }

    def listing(self, **by_runner: dict) -> dict:
        """Store a manifest for each runner as a blob, and return the list that names them."""
        children = [
            {"mediaType": MANIFEST, "digest": self.blob(manifest)["digest"], "runner": runner}
            for runner, manifest in by_runner.items()
        ]
        kind = "application/vnd.ollama.manifest.list.v2+json"
        return {"schemaVersion": 2, "mediaType": kind, "manifests": children}

    def blob(self, content) -> dict:
        """Store a file, bytes, text or JSON value, and return its digest and size."""
        if isinstance(content, Path):
            content = content.read_bytes()
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        entry = {"digest": f"sha256:{hashlib.sha256(content).hexdigest()}", "size": len(content)}
        self.path_of(entry).write_bytes(content)
        return entry

    def path_of(self, entry: dict) -> Path:
        """Return the path of the blob that an entry of a manifest names."""
        return self.root / "blobs" / entry["digest"].replace(":", "-")

    def snapshot(self) -> dict:
        """Return a value that changes if anything in the store is added, removed or written."""
        statuses = {path: path.lstat() for path in [self.root, *self.root.rglob("*")]}
        return {path: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses.items()}

    def _place(self, tree: str, host: str, name: str) -> Path:
        """Make the folders for a model's manifest in a tree, and return the manifest's path."""
        parts = name.split("/") if "/" in name else name.split(":")
        if len(parts) < 4:
            parts = [host, "library", *parts, "latest"][:4]
        path = self.root.joinpath(tree, *parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
