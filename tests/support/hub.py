"""A stand-in for the Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from laneway_abi.model_spec import ModelSpec
from laneway_engine.checkpoint.hub.repository import HubAccess
from laneway_engine.checkpoint.locate import locate_model
from laneway_engine.checkpoint.memory_limit import MemoryLimit


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


@contextmanager
def serve_hub(files, *, lists_trees=True):
    """Give its URL and a list of what has been downloaded. To change `files` is to commit."""
    downloaded = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, commit = unquote(urlsplit(self.path).path), commit_of(files)
            name = path.partition("/resolve/")[2].partition("/")[2]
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
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloaded
        finally:
            server.shutdown()


def locate(repository):
    """The folder of a real checkpoint, which is downloaded if need be."""
    return locate_model(ModelSpec(repository, repository), HubAccess(), MemoryLimit()).folder
