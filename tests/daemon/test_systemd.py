import os
import re
import socket
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest

import laneway
from laneway_abi.processes.children import EXIT_BAD_SETTINGS
from tests.support.daemons import LANEWAY, clean_environment, until


@pytest.mark.parametrize("abstract", [False, True])
def test_the_manager_hears_of_loading_readiness_health_and_stopping(daemons, tiny_model, abstract):
    daemon = daemons.prepare(model=tiny_model)
    address = "@" * abstract + str(daemon.folder / "notify")
    (daemon.folder / "log").touch()
    journal = (daemon.folder / "log").stat()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))

        def hear_until(word):
            heard = []
            while word not in heard:
                heard += manager.recv(4096).decode().splitlines()
            return heard

        stream = f"{journal.st_dev}:{journal.st_ino}"
        daemon.launch(
            environment={
                "NOTIFY_SOCKET": address,
                "WATCHDOG_USEC": 300_000,
                "JOURNAL_STREAM": stream,
            }
        )
        assert "EXTEND_TIMEOUT_USEC=30000000" in hear_until("READY=1")
        assert daemon.status().ready
        for _ in range(3):
            assert hear_until("WATCHDOG=1") == ["WATCHDOG=1"]
        daemon.process.terminate()
        hear_until("STOPPING=1")
        assert daemon.process.wait() == 0
    assert re.findall(r"^(.*): (?:loaded|serving)", daemon.log, re.MULTILINE) == [
        "<6>worker 0",
        "<6>laneway",
    ]


def install(root, *flags):
    command = [LANEWAY, "service", "install", f"--root={root}", *flags]
    return subprocess.run(
        command, capture_output=True, text=True, env=clean_environment(XDG_CONFIG_HOME="/config")
    )


def test_install_writes_units_and_keeps_an_existing_configuration(tmp_path):
    assert install(tmp_path, '--model=a/"b"', "--http=localhost:8080").returncode == 0
    config = tmp_path / "etc/laneway/laneway.toml"
    assert tomllib.loads(config.read_text()) == {"model": 'a/"b"', "library": True}
    service = (tmp_path / "etc/systemd/system/laneway.service").read_text()
    assert f'ExecStart="{LANEWAY}" serve --config "/etc/laneway/laneway.toml"\n' in service
    assert not re.search("MemoryDenyWriteExecute|PrivateDevices|PrivateUsers", service)
    assert (
        "ListenStream=127.0.0.1:8080\n"
        in (tmp_path / "etc/systemd/system/laneway.socket").read_text()
    )

    config.write_text("lanes = 2")
    assert (install(tmp_path).returncode, install(tmp_path, "--model=other").returncode) == (0, 1)
    assert config.read_text() == "lanes = 2"


def test_the_sandbox_shows_the_configured_models_files_after_every_install(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as hidden:
        snapshot, blobs = Path(hidden, "snapshot"), Path(hidden, "blobs")
        snapshot.mkdir()
        (snapshot / "config.json").symlink_to(blobs / "1")
        for flags in ([f"--model={snapshot}"], []):
            assert install(tmp_path, *flags).returncode == 0
            service = (tmp_path / "etc/systemd/system/laneway.service").read_text()
            assert f'BindReadOnlyPaths="{blobs}"\nBindReadOnlyPaths="{snapshot}"' in service


@pytest.mark.parametrize(
    "flag",
    ["--http=127.0.0.1:99999", "--http=1:2\nExecStart=/bin/sh", "--api-key-file=a\nUser=root"],
)
def test_a_flag_cannot_add_lines_to_a_unit(tmp_path, flag):
    assert (install(tmp_path, flag).returncode, list(tmp_path.iterdir())) == (1, [])


def test_the_system_unit_cannot_be_given_a_user_namespace(tmp_path):
    done = install(tmp_path, "--user-namespaces")
    assert (done.returncode, "--user" in done.stderr, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.parametrize("scope", [[], ["--user"]], ids=["system", "user"])
def test_a_failure_to_set_up_the_sandbox_is_not_retried(tmp_path, scope):
    install(tmp_path, *scope)
    service, sockets = (path.read_text() for path in sorted(tmp_path.rglob("laneway.s*")))
    statuses = re.search("^RestartPreventExitStatus=(.*)", service, re.MULTILINE)[1].split()
    assert set(map(int, statuses)) >= {EXIT_BAD_SETTINGS, *range(200, 256)}
    assert "\nFlushPending=yes\n" in sockets  # or a waiting client would start it over and over


@pytest.mark.systemd
@pytest.mark.parametrize(
    ("flags", "worst_score"),
    [([], 2.5), (["--user", "--user-namespaces"], 2.5), (["--user", "--no-user-namespaces"], 6.5)],
    ids=["system", "user", "user without namespaces"],
)
def test_the_units_verify_and_score_as_hardened(tmp_path, flags, worst_score):
    install(tmp_path, *flags, "--http=127.0.0.1:8080", "--api-key-file=/etc/100% keys")
    scope = flags[:1]
    units = sorted(tmp_path.rglob("laneway.s*"))

    def analyze(*arguments):
        command = ["systemd-analyze", *scope, *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, env=clean_environment(XDG_RUNTIME_DIR=tmp_path)
        )

    verified = analyze("verify", *units)
    assert (len(units), verified.returncode, verified.stdout + verified.stderr) == (2, 0, "")
    report = analyze("security", "--offline=true", units[0]).stdout
    score = float(re.search(r"exposure level for laneway.service: ([\d.]+)", report)[1])
    assert score <= worst_score


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def activate(daemon, address):
    passed = [f"--setenv={name}" for name in os.environ if name.startswith("HF_")]
    daemon.launch(wrapper=["systemd-socket-activate", "-l", daemon.socket, "-l", address, *passed])
    until(lambda: daemon.log.count("Listening on") == 2)


@pytest.mark.systemd
def test_socket_activation_serves_both_listeners_and_leaves_the_socket(daemons, tiny_model):
    daemon, port = daemons.prepare(model=tiny_model), free_port()
    activate(daemon, f"127.0.0.1:{port}")
    with daemon.connect() as client:  # which starts it
        text = client.generate("hello", seed=1, max_tokens=4).result().text
    assert daemon.url == f"http://127.0.0.1:{port}"
    assert (
        daemon.http("/v1/completions", {"prompt": "hello", "seed": 1, "max_tokens": 4})[2][
            "choices"
        ][0]["text"]
        == text
    )
    daemon.process.terminate()
    assert (daemon.process.wait(), daemon.socket.is_socket()) == (0, True)


@pytest.mark.systemd
def test_an_inherited_listener_beyond_loopback_needs_a_key_too(daemons, tiny_model):
    daemon = daemons.prepare(model=tiny_model)
    activate(daemon, f"0.0.0.0:{free_port()}")
    with pytest.raises(laneway.Unavailable, match="could not start"):  # so it is not started again
        daemon.connect()
    assert (daemon.process.wait(), "give --api-key-file" in daemon.log) == (EXIT_BAD_SETTINGS, True)
