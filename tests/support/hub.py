"""A stand-in for the Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from laneway_abi.model_spec import ModelSpec
from laneway_engine.checkpoint.hub.repository import HubAccess
from laneway_engine.checkpoint.locate import locate_model
from laneway_engine.checkpoint.memory_limit import MemoryLimit


@lru_cache(32)
def _sha256(body):
    return hashlib.sha256(body).hexdigest()


def commit_of(files):
    return hashlib.sha1(repr([(n, _sha256(files[n])) for n in sorted(files)]).encode()).hexdigest()


@dataclass
class Faults:
    """How the hub misbehaves. A test may change these while it runs."""

    refusal: tuple[int, str] | None = None  # a status and an error code, unless `token` is sent
    token: str | None = None
    weights_gate: threading.Event | None = None  # the second half of the weights waits for it
    cuts: int = 0  # this many downloads of the weights end half-way
    damages: int = 0  # this many have a wrong last byte
    ignores_ranges: bool = False
    claimed_size: int | None = None  # of the weights
    starts: list[int] = field(default_factory=list)  # where each download of weights began


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@contextmanager
def serve_hub(files, *, lists_trees=True, faults=None):
    """Give its URL and a list of what has been downloaded. To change `files` is to commit."""
    downloaded, faults = [], faults or Faults()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, commit = unquote(urlsplit(self.path).path), commit_of(files)
            name = path.partition("/resolve/")[2].partition("/")[2]
            if faults.refusal and self.headers["Authorization"] != f"Bearer {faults.token}":
                self.send_response(faults.refusal[0])
                self.send_header("X-Error-Code", faults.refusal[1])
                self.end_headers()
                return
            if name:
                body = files[name]
                downloaded.extend([name] * (self.command == "GET"))
            elif "/tree/" in path and not lists_trees:
                self.send_error(404)
                return
            elif "/tree/" in path:
                tree = [
                    {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                    for n, b in files.items()
                ]
                body = json.dumps(tree).encode()
            else:
                listed = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "some/model", "sha": commit, "siblings": listed}).encode()
            with suppress(ConnectionError):
                self.send(body, commit, is_weights=name.endswith((".safetensors", ".gguf")))

        do_HEAD = do_GET

        def send(self, body, commit, *, is_weights):
            asked = None if faults.ignores_ranges else self.headers["Range"]
            start = int(asked.removeprefix("bytes=").partition("-")[0]) if asked else 0
            claimed = faults.claimed_size if is_weights and self.command == "HEAD" else None
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(claimed or len(body) - start))
            self.send_header("ETag", _sha256(body)[: 64 if is_weights else 40])
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            if self.command == "HEAD":
                return
            if is_weights:
                faults.starts.append(start)
                half = max(start, len(body) // 2)
                self.wfile.write(body[start:half])
                start = half
                if faults.weights_gate:
                    faults.weights_gate.wait()
                if faults.cuts:
                    faults.cuts -= 1
                    return
                if faults.damages:
                    faults.damages -= 1
                    body = body[:-1] + bytes([body[-1] ^ 1])
            self.wfile.write(body[start:])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloaded
        finally:
            if faults.weights_gate:
                faults.weights_gate.set()
            server.shutdown()


def locate(repository):
    """The folder of a real checkpoint, which is downloaded if need be."""
    return locate_model(ModelSpec(repository, repository), HubAccess(), MemoryLimit()).folder
