import ctypes
import json
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.daemons import children_of

PROBE = """
import json, os, socket, sys
from laneway_abi.processes.confinement import confine

folder, port = sys.argv[1], int(sys.argv[2])
given = open(f"{folder}/secret")
confined = confine([]) if sys.argv[3] == "confine" else False
outcomes = {}
for name, attempt in {
    "import": lambda: __import__("numpy"),
    "read a given descriptor": given.read,
    "read /proc/self": lambda: open("/proc/self/status").read(),
    "read": lambda: open(f"{folder}/secret").read(),
    "list": lambda: os.listdir(folder),
    "read its parent's environment": lambda: open(f"/proc/{os.getppid()}/environ").read(),
    "write": lambda: open(f"{folder}/new", "w"),
    "chmod": lambda: os.chmod(f"{folder}/secret", 0o644),
    "truncate": lambda: os.truncate(f"{folder}/secret", 0),
    "socket pair": socket.socketpair,
    "delete": lambda: os.unlink(f"{folder}/secret"),
    "run": lambda: __import__("subprocess").run(["/bin/true"]),
    "tcp": lambda: socket.socket().connect(("127.0.0.1", port)),
    "udp": lambda: socket.socket(type=socket.SOCK_DGRAM),
    "unix": lambda: socket.socket(socket.AF_UNIX),
}.items():
    try:
        attempt()
        outcomes[name] = "allowed"
    except PermissionError:
        outcomes[name] = "denied"
print(json.dumps([confined, outcomes]))
"""


def probe(folder, mode):
    (folder / "secret").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [sys.executable, "-P", "-c", PROBE, folder, str(server.getsockname()[1]), mode]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_a_confined_process_is_denied_what_a_free_one_may_do(tmp_path):
    assert set(probe(tmp_path, "free")[1].values()) == {"allowed"}
    confined, outcomes = probe(tmp_path, "confine")
    assert confined == kernel_has_landlock()
    allowed = [name for name, outcome in outcomes.items() if outcome == "allowed"]
    assert not {"tcp", "udp", "unix", "socket pair", "chmod", "truncate"} & set(allowed)
    assert not confined or allowed == ["import", "read a given descriptor", "read /proc/self"]


def kernel_has_landlock():
    return ctypes.CDLL(None).syscall(444, None, 0, 1) > 0


def test_every_thread_of_the_daemons_children_is_confined_and_has_no_secrets(daemons, tiny_model):
    daemon = daemons.prepare(model=tiny_model, threads=3, socket_mode=660).launch(
        environment={"HF_TOKEN": "hush"}
    )
    status, children = daemon.wait_ready().status(), children_of(daemon.process.pid)
    assert status.confined == status.workers[0].confined == kernel_has_landlock()
    assert daemon.socket.stat().st_mode & 0o777 == 0o660
    threads = [thread for pid in children for thread in Path(f"/proc/{pid}/task").iterdir()]
    assert len(threads) >= 4
    for thread in threads:
        assert "NoNewPrivs:\t1\nSeccomp:\t2" in (thread / "status").read_text()
        assert b"hush" not in (thread / "environ").read_bytes()
