"""A Python program written for a release works with today's package."""

import ast
import subprocess
import sys
from pathlib import Path

import laneway
from tests.compat.comparison import assert_kept
from tests.compat.python_names import describe_package
from tests.compat.releases import for_each


def test_every_name_keeps_its_signature_and_fields(release):
    assert_kept(release.record("python"), describe_package(laneway))
    assert isinstance(laneway.__version__, str)


@for_each("use", lambda release: release.program.USES)
def test_the_releases_program_runs_on_todays_client(daemon, use):
    use(daemon.socket)  # it asserts for itself


def test_ray_finds_the_application_at_its_import_path():
    """The module is read and not imported, so that this needs no Ray."""
    find = "import importlib.util as u; print(u.find_spec('laneway_daemon.cluster.app').origin)"
    path = Path(subprocess.check_output([sys.executable, "-P", "-c", find], text=True).strip())
    functions = [node for node in ast.parse(path.read_text()).body if type(node) is ast.FunctionDef]
    (build,) = (function.args for function in functions if function.name == "build")
    assert len(build.posonlyargs + build.args) - len(build.defaults) == 1
    assert all(build.kw_defaults)
