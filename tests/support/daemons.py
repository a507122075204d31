"""Real daemons for the tests, and ways to watch them."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import msgpack

import laneway
from laneway_abi.protocol.wire import Wire

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LANEWAY = str(Path(sys.executable).with_name("laneway"))
ANY_PORT = "127.0.0.1:0"
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def clean_environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LANEWAY_")}
    return kept | {name: str(value) for name, value in variables.items()}


def gpu_flags(layers):
    """A software device compiles a step's shaders so slowly that its worker would seem to hang."""
    return {"gpu_layers": layers} | ({"hang_timeout": 600} if layers else {})


def until(condition):
    """For state that has no event to wait on. The limit only ends a test that has failed."""
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def children_of(pid):
    """By module name."""
    children = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((process / "stat").read_text().rpartition(")")[2].split()[1]) == pid:
                children[int(process.name)] = (process / "cmdline").read_text().split("\0")[3]
    return children


class Daemon:
    command = "serve"

    def __init__(self, folder, flags):
        self.folder, self.flags = folder, flags
        self.socket = folder / "socket"
        self.state_dir = folder / "state"
        self.process = None
        self._earlier_log = 0  # the characters from before the latest launch

    def launch(self, *, wrapper=(), environment=None, **changes):
        self.flags |= changes
        flags = {"socket": self.socket, "state_dir": self.state_dir} | self.flags
        arguments = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, values in flags.items()
            for value in (values if isinstance(values, list) else [values])
        ]
        with (self.folder / "log").open("a") as log:
            self._earlier_log = len(self.log)
            self.process = subprocess.Popen(
                [*wrapper, LANEWAY, self.command, *arguments],
                stderr=log,
                env=clean_environment(**environment or {}),
            )
        return self

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, self.log
            with suppress(laneway.Unavailable), self.connect(reconnect_s=0) as client:
                return client.status().ready

        until(ready)
        return self

    def connect(self, **options):
        return laneway.connect(self.socket, **options)

    def raw(self, *, greet=True):
        return RawClient(self.socket, greet=greet)

    def status(self):
        with self.connect() as client:
            return client.status()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def url(self):
        return until(lambda: re.findall(r"http://\S+", self.log[self._earlier_log :]))[-1]

    def http(self, path, body=None, **headers):
        """The status, headers and body. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with closing(HTTPConnection("127.0.0.1", int(self.url.rpartition(":")[2]))) as connection:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(named.pop("method", "POST" if data else "GET"), path, data, named)
            response = connection.getresponse()
            content = response.read().decode()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, response.headers, json.loads(content) if is_json else content

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def signal_worker(self, number=signal.SIGKILL, index=0):
        pid = until(lambda: (worker := self.status().workers[index]).ready and worker.pid)
        os.kill(pid, number)
        return pid


class Daemons(ExitStack):
    def __init__(self, model, cache_dir, **flags):
        super().__init__()
        self._defaults = {"model": model, "cache_dir": cache_dir} | flags

    def prepare(self, **flags):
        """Not under pytest's folders, whose names are too long for a socket."""
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="laneway-test-")))
        daemon = Daemon(folder, self._defaults | flags)
        self.callback(daemon.kill)
        return daemon

    def start(self, **flags):
        return self.prepare(**flags).launch().wait_ready()


def frame(value):
    body = msgpack.packb(value)
    return len(body).to_bytes(4, "big") + body


class RawClient:
    """Speaks the socket protocol as docs/protocol.md gives it, and reads only when told to."""

    def __init__(self, path, *, greet):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        self.wire = Wire(self.socket)
        self.frames = iter(self.wire)
        if greet:
            self.send(type="hello", protocol=1)
            self.welcome = self.read()

    def send(self, **fields):
        self.socket.sendall(frame(fields))

    def read(self):
        return next(self.frames, None)

    def read_until(self, kind):
        frames = [self.read()]
        while frames[-1]["type"] != kind:
            assert frames[-1]["type"] != "failed", frames[-1]
            frames.append(self.read())
        return frames

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wire.close()
