"""Options and fixtures for all the tests."""

import json
import signal
from pathlib import Path

import pytest

from laneway_engine.kernels import binding
from tests.support.daemons import ANY_PORT, REAL_MODEL, Daemons
from tests.support.tiny import write_checkpoint
from tests.support.user import new_user


def pytest_addoption(parser):
    parser.addoption("--kernel-library", help="test this build of the kernels")
    parser.addoption("--family", help="test this kernel family alone; it must be runnable")
    parser.addoption("--gpu-layers", type=int, default=0, help="for the tests marked `gpu`")
    parser.addoption("--simulations", type=int, default=60, help="how many seeds to simulate")


def pytest_configure(config):
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job would pass it on ignored
    if path := config.getoption("--kernel-library"):
        binding._library_path = lambda: Path(path)


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        only = metafunc.config.getoption("--family")
        names = [only] if only else binding.runnable_families()
        metafunc.parametrize("family", [binding.KernelFamily(name) for name in names], ids=names)


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_users_own_daemon_and_library(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
            patch.setenv(variable, str(tmp_path_factory.mktemp("xdg")))
        yield


@pytest.fixture(scope="session")
def reference():
    return json.loads((Path(__file__).parent / "fixtures/reference.json").read_text())


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_daemon(cache_dir):
    """SmolLM2 with the default settings, for tests that leave it running."""
    with Daemons(REAL_MODEL, cache_dir) as daemons:
        yield daemons.start(http=ANY_PORT)


@pytest.fixture
def client(real_daemon):
    with real_daemon.connect() as client:
        yield client


@pytest.fixture
def daemons(cache_dir):
    """Starts daemons of SmolLM2, or of another `model`, and stops them after the test."""
    with Daemons(REAL_MODEL, cache_dir) as daemons:
        yield daemons


@pytest.fixture
def user(tmp_path, tiny_model):
    """Someone with empty folders, whose hub has the tiny model."""
    with new_user(tmp_path, tiny_model) as user:
        yield user


@pytest.fixture(scope="session")
def gpu_layers(pytestconfig):
    return pytestconfig.getoption("--gpu-layers")


@pytest.fixture(scope="session")
def ggufs():
    from tests.support import ggufs  # it needs the gguf package

    return ggufs


@pytest.fixture(scope="session")
def tiny_gguf(ggufs, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("gguf"), head_dim=32)
    return ggufs.write_llama(folder, folder / "tiny.gguf")


@pytest.fixture(scope="session")
def recurrent_gguf(ggufs, tmp_path_factory):
    return ggufs.write_mamba(tmp_path_factory.mktemp("gguf") / "mamba.gguf")


@pytest.fixture(scope="session")
def sliding_gguf(ggufs, tmp_path_factory):
    return ggufs.write_gemma3(tmp_path_factory.mktemp("gguf") / "gemma3.gguf")
