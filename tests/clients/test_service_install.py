"""The user unit on machines with and without user namespaces, and where it keeps its state."""

import ctypes
import errno
import os
import re
import shutil
import struct
import subprocess
import tomllib
from pathlib import Path

import pytest

from laneway._cli import ollama_access, user_namespaces
from laneway._cli.units import InstallPlan
from tests.support.daemons import LANEWAY, clean_environment

CLONE_NEWNS, CLONE_NEWUSER, PR_CAPBSET_DROP = 0x20000, 0x10000000, 24
UNSHARE, PRCTL = {"x86_64": (272, 157), "aarch64": (97, 167)}[os.uname().machine]
NEEDS_A_NAMESPACE = re.compile(
    r"^(Private|Protect|Capability|Bind|Read(Write|Only)Paths)", re.MULTILINE
)
STORED = {"conversations.sqlite3": "turns", "controllers/uid-1/a.wasm": "module"}


def refusing(call, argument):
    """Return a `preexec_fn` after which the kernel refuses that call with that first argument."""
    load, if_equal, answer = 0x20, 0x15, 0x06
    program = [
        (load, 0, 0, 0),
        (if_equal, 0, 3, call),
        (load, 0, 0, 16),
        (if_equal, 0, 1, argument),
        (answer, 0, 0, 0x00050000 | errno.EPERM),
        (answer, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *line) for line in program))
    prctl = ctypes.CDLL(None).prctl

    def add_filter():
        prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # no new privileges
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        assert prctl(22, ctypes.c_ulong(2), header) == 0

    return add_filter


class Home:
    def __init__(self, path):
        self.path = path
        self.config, self.state = path / "config/laneway", path / "state/laneway"

    def install(self, *flags, root=None, preexec_fn=None):
        """Install for a user who has this home, and return the output and the service unit."""
        environment = clean_environment(
            HOME=self.path,
            XDG_CONFIG_HOME=self.config.parent,
            XDG_STATE_HOME=self.state.parent,
            STATE_DIRECTORY="",
        )
        done = subprocess.run(
            [LANEWAY, "service", "install", "--user", *flags, *([f"--root={root}"] * bool(root))],
            capture_output=True,
            text=True,
            env=environment,
            preexec_fn=preexec_fn,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout, next((root or self.path).rglob("laneway.service")).read_text()


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


def state_of(unit):
    """Return the folder that the service stores in, which must not be left to systemd's version."""
    assert not re.search("^StateDirectory=|%S", unit, re.MULTILINE)
    (folder,) = re.findall(r'^Environment="STATE_DIRECTORY=(.*)"$', unit, re.MULTILINE)
    assert f'ReadWritePaths="-{folder}"' in unit or "ProtectHome" not in unit
    return folder


def store(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def holds(folder, files):
    return all((folder / name).read_text() == text for name, text in files.items())


@pytest.mark.parametrize(
    "refused",
    [(UNSHARE, CLONE_NEWUSER), (UNSHARE, CLONE_NEWNS), (PRCTL, PR_CAPBSET_DROP)],
    ids=["user namespace", "mount namespace", "capability drop"],
)
def test_the_unit_needs_no_namespace_where_the_kernel_refuses_a_step(home, refused):
    said, unit = home.install(preexec_fn=refusing(*refused))
    assert not NEEDS_A_NAMESPACE.search(unit)
    assert {"NoNewPrivileges=yes", "SystemCallFilter=~@privileged"} <= set(unit.splitlines())
    assert "lighter sandbox" in said


def test_the_unit_has_the_full_sandbox_where_namespaces_work(home):
    trial = ["unshare", "--map-root-user", "--mount", "true"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("this machine allows no user namespaces")
    if user_namespaces.restricted_by_apparmor():
        pytest.skip("AppArmor restricts user namespaces")
    said, unit = home.install()
    assert {"PrivateUsers=yes", "CapabilityBoundingSet="} <= set(unit.splitlines())
    assert "lighter" not in said


def test_apparmors_restriction_counts_even_if_the_installing_terminal_is_exempt(
    tmp_path, monkeypatch
):
    (tmp_path / "switch").write_text("1\n")
    monkeypatch.setattr(user_namespaces, "APPARMOR_SWITCH", tmp_path / "switch")
    assert not user_namespaces.available_to_services()


def test_a_package_gets_the_unit_that_starts_anywhere_unless_it_asks(home, tmp_path):
    said, unit = home.install(root=tmp_path / "root")
    assert (NEEDS_A_NAMESPACE.search(unit), "--user-namespaces" in said) == (None, True)
    _, unit = home.install(
        "--user-namespaces", root=tmp_path / "root", preexec_fn=refusing(UNSHARE, CLONE_NEWUSER)
    )
    assert "PrivateUsers=yes" in unit
    assert (state_of(unit), home.path.exists()) == (str(home.state), False)


def test_a_new_service_stores_where_the_daemon_does_by_hand(home):
    for _ in range(2):  # the second time, the configuration's folder is there
        assert state_of(home.install("--user-namespaces")[1]) == str(home.state)
        assert home.state.lstat().st_mode == 0o40700


@pytest.mark.parametrize("name", STORED)
def test_what_lies_in_the_configurations_folder_is_reached_by_the_service_and_by_hand(home, name):
    store(home.config, files := {name: STORED[name]})
    for _ in range(2):  # the second time, there is a link like the one that systemd 254 makes
        assert state_of(home.install("--user-namespaces")[1]) == str(home.state)
        assert home.state.readlink().as_posix() == "../config/laneway"
        assert holds(home.state, files)
        assert holds(home.config, files)


def test_where_both_folders_are_in_use_the_service_keeps_its_own_and_says_so(home):
    store(home.config, STORED)
    store(home.state, by_hand := {"conversations.sqlite3": "other turns"})
    said, unit = home.install("--user-namespaces")
    assert state_of(unit) == str(home.config)
    assert (holds(home.config, STORED), holds(home.state, by_hand)) == (True, True)
    assert f"`laneway serve` uses {home.state}" in said


def test_a_new_configuration_names_the_engine_and_an_ollama_model(home, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", "/srv/100% models")
    _, unit = home.install("--engine=llama.cpp", "--model=ollama:qwen3:4b", "--no-user-namespaces")
    config = tomllib.loads((home.config / "laneway.toml").read_text())
    assert config == {"model": "ollama:qwen3:4b", "engine": "llama.cpp", "library": True}
    assert 'Environment="OLLAMA_MODELS=/srv/100%% models"' in unit.splitlines()


def test_the_systems_service_reaches_ollamas_stores_only_if_it_serves_from_them(
    tmp_path, monkeypatch
):
    def lines_for(model, library=False):
        service, _ = InstallPlan(False, [model], None, None, library=library).units().values()
        return set(service.splitlines())

    (store := tmp_path / ".ollama/models").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("OLLAMA_MODELS", "SUDO_USER"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(ollama_access, "service_group", lambda: "ollama")
    monkeypatch.setattr("laneway._cli.units._HIDDEN_FOLDERS", [tmp_path])
    assert lines_for("ollama:qwen3") == lines_for("other", library=True)
    assert lines_for("ollama:qwen3") - lines_for("ollama/qwen3:Q4_0") == {
        f'Environment="OLLAMA_MODELS={store}"',
        f'BindReadOnlyPaths="-{store}"',
        "SupplementaryGroups=ollama",
    }


def test_a_users_service_shares_the_users_hub_cache_and_token(home, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(hub := home.path / "elsewhere"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    _, unit = home.install("--user-namespaces")
    assert re.findall(r"^.*(?:HF_|HUB|/hub).*$", unit, re.MULTILINE) == [
        f'Environment="HF_HOME={hub}"',
        "Environment=LANEWAY_EXTRA_HUB_CACHE=%C/laneway/huggingface/hub",
        f'ReadWritePaths="-{hub}/hub"',
    ]
    assert (hub / "hub").is_dir()


def test_the_systems_service_reads_the_users_downloads_and_reloads_the_real_key_file():
    hub, keys = Path("/home/user/.cache/huggingface/hub"), Path("/srv/$keys")
    service, _ = InstallPlan(False, [], None, keys, shared_hub_cache=hub).units().values()
    assert f'Environment="LANEWAY_EXTRA_HUB_CACHE={hub}"\n' in service
    assert f'BindReadOnlyPaths="-{hub}"\n' in service
    assert re.search(r'^ExecReload=\+.* reload .* --api-key-file "/srv/\$\$keys"$', service, re.M)
