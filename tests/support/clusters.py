"""A real local Ray, and `laneway cluster` on it."""

import os
import re
import signal
import socket
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.daemons import Daemon, until


def descendants(pid):
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found[int(process.name)] = parent_of(int(process.name))
    processes = {pid}
    while more := {child for child, parent in found.items() if parent in processes} - processes:
        processes |= more
    return processes - {pid}


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def daemons_under(ancestor):
    pids = []
    for pid in descendants(ancestor):
        with suppress(OSError):
            if "\0laneway_daemon\0" in Path(f"/proc/{pid}/cmdline").read_text():
                pids.append(pid)
    return pids


def niceness(pids):
    found = set()
    for pid in pids:
        with suppress(ProcessLookupError):
            found.add(os.getpriority(os.PRIO_PROCESS, pid))
    return found


class Cluster(Daemon):
    command = "cluster"

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, self.log
            return " replicas at " in self.log

        until(ready)
        return self

    def daemons(self):
        return daemons_under(self.process.pid)

    def metric(self, name, **headers):
        """Summed over its labels."""
        lines = re.findall(rf"^laneway_{name}\S* (\S+)$", self.http("/metrics", **headers)[2], re.M)
        return sum(map(float, lines))

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
        return self.process.wait()


@contextmanager
def outside_world():
    """An environment whose HTTP proxy is a socket that nothing may ever connect to."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        yield {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        proxy.setblocking(False)
        with suppress(BlockingIOError), proxy.accept()[0] as caller:
            raise AssertionError(f"something reached beyond this machine: {caller.recv(200)}")


@contextmanager
def cluster(model, cache_dir, environment=(), **flags):
    """The model must be on this machine already."""
    with tempfile.TemporaryDirectory(prefix="laneway-test-") as folder, outside_world() as closed:
        started = Cluster(
            Path(folder), {"model": model, "cache_dir": cache_dir, "http": "127.0.0.1:0"} | flags
        )
        started.launch(environment=closed | dict(environment))
        try:
            yield started
        finally:
            started.stop()
