"""Race llama-server on a GPU: python -m tests.measure.gpu_race LLAMA_SERVER GGUF --out FOLDER

Both servers hold the model at once, with the same lanes and context. The exit status is 1 if
Laneway has under 0.95 of llama-server's speed in any workload.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from laneway_bench.results import Row
from tests.support.daemons import ANY_PORT, LANEWAY, Daemons, gpu_flags, until

GOAL = 0.95
LANES, CONTEXT = 8, 2048
PEER = "llama-server"


@contextmanager
def llama_server(program, gguf, log_path):
    """Run llama-server with all its layers on the GPU, and yield its URL once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = ["-m", gguf, "-ngl", 999, "-np", LANES, "-c", LANES * CONTEXT, "--port", port]

    def ready():
        if process.poll() is not None:
            sys.exit(f"{PEER} did not start; see {log_path}")
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200

    with log_path.open("w") as log:
        command = [program, "--host", "127.0.0.1", *map(str, flags)]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        until(ready)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def race(program, gguf, out, rounds):
    """Run laneway-bench on both servers, and return the name of the device."""
    with tempfile.TemporaryDirectory() as cache, Daemons(gguf, cache, **gpu_flags(-1)) as daemons:
        daemon = daemons.start(
            lanes=LANES, context=CONTEXT, kv_tokens=LANES * CONTEXT, speculate="off", http=ANY_PORT
        )
        device = daemon.status().models[0].device
        listed = subprocess.check_output([program, "--list-devices"], text=True)
        if device.split(", ")[0] not in listed:  # it would run on the CPU, and lose
            sys.exit(f"Laneway runs on {device}, which {program} does not list:\n{listed}")
        with llama_server(program, gguf, out / f"{PEER}.log") as url:
            targets = [f"laneway={daemon.url}", f"{PEER}={url}"]
            bench = [f"{LANEWAY}-bench", *targets, f"--rounds={rounds}", f"--out={out}"]
            if status := subprocess.call(bench):  # it has said why
                sys.exit(status)
    return device


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("gguf")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    device = race(arguments.llama_server, arguments.gguf, arguments.out, arguments.rounds)
    rows = [Row(**row) for row in json.loads((arguments.out / "results.json").read_text())["rows"]]
    ratios = {row.title: row.advantage("laneway", PEER) for row in rows if row.unit == "tokens/s"}
    print(f"On {device}, the goal is {GOAL}x.")
    for title, ratio in ratios.items():
        print(f"{title}: {ratio:.3f}x, {'met' if ratio >= GOAL else 'MISSED'}")
    return int(min(ratios.values()) < GOAL)


if __name__ == "__main__":
    sys.exit(main())
