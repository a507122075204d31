"""Laneway as a user installs it, away from the checkout."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemons import REAL_MODEL, clean_environment
from tests.support.hub import locate

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[1]
PAGE = "doors/http/static"
EXTRAS = {
    "pull some/model:Q4_0 --engine=llama.cpp": "llama-cpp-python",
    "run hello --model=mamba.gguf": "llama-cpp-python",
    f"serve --allow-controllers --model={REAL_MODEL}": "wasmtime",
    "cluster --http=127.0.0.1:8080": "ray[serve]",
}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_laneway_answers(tmp_path, cache_dir, ggufs, source):
    environment = clean_environment(LANEWAY_SOCKET=tmp_path / "none", LANEWAY_CACHE_DIR=cache_dir)

    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE
        ).stdout

    run(sys.executable, "-m", "venv", "env")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("env/bin/pip", "wheel", "-q", "--no-deps", ROOT)
        (requirement,) = tmp_path.glob("laneway-*.whl")
    run("env/bin/pip", "install", "-q", requirement)
    assert not [
        *tmp_path.glob("env/lib/*/site-packages/llama_cpp"),
        *tmp_path.glob("env/lib/*/site-packages/gguf"),
    ]
    ggufs.write_mamba(tmp_path / "mamba.gguf")
    for model in (REAL_MODEL, ggufs.write_llama(locate(REAL_MODEL), tmp_path / "real.gguf")):
        reply = run(
            "env/bin/laneway",
            "run",
            "What is the capital of France?",
            "--temperature=0",
            "--max-tokens=7",
            f"--model={model}",
        )
        assert reply == b"The capital of France is Paris.\n"
    assert (tmp_path / "env/share/laneway/controllers/laneway_controller.h").is_file()
    (package,) = tmp_path.glob("env/lib/*/site-packages/laneway_daemon")
    assert _names(package / PAGE) == _names(ROOT / "daemon/laneway_daemon" / PAGE)

    for arguments, needed in EXTRAS.items():
        command = ["env/bin/laneway", *arguments.split()]
        refusal = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        python, *advice = shlex.split(refusal.stderr.decode().partition("add it with: ")[2])
        assert Path(python).parent == tmp_path / "env/bin"
        assert advice[:3] == ["-m", "pip", "install"]
        assert [each.partition("<")[0] for each in advice[3:]] == [needed]


def _names(folder):
    return sorted(path.name for path in folder.iterdir())
