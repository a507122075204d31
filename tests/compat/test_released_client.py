"""A release's own client and commands, built from git's history, work with today's daemon."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.compat import commands
from tests.compat.comparison import assert_kept, shape
from tests.compat.releases import FOLDER, for_each, launch
from tests.support.daemons import clean_environment

pytestmark = [pytest.mark.compat, pytest.mark.timeout(600)]

ROOT = FOLDER.parents[1]
# It runs a program, and then prints the file of each of Laneway's modules that was imported.
TRACED = """
import runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
for name, module in sys.modules.items():
    if name.startswith("laneway"):
        print(module.__file__)
"""


def git(*arguments):
    return subprocess.check_output(["git", "-C", ROOT, *arguments])


@pytest.fixture
def programs(release, tmp_path):
    """The `bin` folder of an environment that has only the release. It is kept for the next run."""
    commit = release.record("release")["commit"]
    environment = ROOT / "build/compat" / commit
    if not (environment / "installed").exists():
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
            archive.extractall(tmp_path, filter="data")
        subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
        install = [environment / "bin/pip", "install", "-q", "--no-compile", tmp_path]
        subprocess.run(install, check=True)
        (environment / "installed").touch()
    return environment / "bin"


def start_program(release, programs, use, daemon):
    return subprocess.Popen(
        [
            programs / "python",
            "-I",
            "-c",
            TRACED,
            release.folder / "program.py",
            use,
            daemon.socket,
        ],
        env=clean_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def assert_ran_on_the_release(release, programs, program):
    """Every module that it imported must be, byte for byte, a file of the release's commit."""
    files = program.communicate("\n")[0].splitlines()
    assert program.returncode == 0
    assert files
    assert all(Path(file).is_relative_to(programs.parent) for file in files)
    released = git("ls-tree", "-r", "--object-only", release.record("release")["commit"])
    assert set(git("hash-object", "--no-filters", *files).split()) <= set(released.split())


@for_each("use", lambda release: release.program.USES)
def test_the_releases_program_runs_on_its_own_client(release, programs, daemon, use):
    with start_program(release, programs, use.__name__, daemon) as program:
        assert_ran_on_the_release(release, programs, program)


def test_its_stream_goes_on_after_todays_daemon_is_killed(release, programs, daemons):
    daemon = launch(release.prepare(daemons)).wait_ready()
    with start_program(release, programs, "resume", daemon) as program:
        assert program.stdout.readline() == "The stream is open.\n"
        daemon.kill()
        launch(daemon).wait_ready()
        assert_ran_on_the_release(release, programs, program)
    assert daemon.status().totals.generated_tokens


def test_its_run_command_gets_the_reply_from_todays_daemon(programs, daemon):
    options = {"max_tokens": 8, "seed": 1, "temperature": 0}
    with daemon.connect() as client:
        wanted = client.chat([{"role": "user", "content": "hello"}], **options).result().text
    before = daemon.status().totals.requests
    line = "laneway run --socket socket --max-tokens 8 --seed 1 --temperature 0 hello"
    ran = commands.run_beside(daemon, line, programs=programs)
    assert (ran.returncode, ran.stdout.split()) == (0, wanted.split()), ran.stderr
    assert daemon.status().totals.requests > before


def test_its_status_command_reads_todays_status(release, programs, daemon):
    status = commands.status_json(daemon, programs=programs)
    assert_kept(release.record("commands")["status"], shape([status]))
    assert status["pid"] == daemon.process.pid
    shown = commands.run_beside(daemon, "laneway status --socket socket", programs=programs)
    assert (shown.returncode, status["model"] in shown.stdout) == (0, True), shown.stderr
