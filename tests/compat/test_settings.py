"""A release's settings still hold, from its configuration file, as flags and as variables."""

import shlex
import stat

import pytest

from tests.compat import commands
from tests.compat.releases import for_each

BAD_SETTING, CANNOT_START = 2, 3
# These take any text at first, so their variables are checked by their effects alone.
FREE_TEXT = {"model", "socket", "state_dir", "cache_dir", "trace"}
FREE_TEXT |= {"http", "allow_host", "allow_origin"}


def as_variables(settings):
    spelt = {key: ",".join(v) if isinstance(v, list) else str(v) for key, v in settings.items()}
    return {f"LANEWAY_{key.upper()}": value for key, value in spelt.items()}


def as_flags(settings):
    return shlex.join(
        f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")
        for key, values in settings.items()
        for value in (values if isinstance(values, list) else [values])
    )


def assert_accepted_as_flags(daemon, settings):
    """The socket is taken, which a daemon finds out only once it has accepted its settings."""
    ran = commands.run_beside(daemon, f"laneway serve {as_flags(settings)}")
    assert ran.returncode == CANNOT_START, ran.stderr


def assert_in_effect(release, daemon):
    wanted, key = release.settings, release.http_requests.KEY
    with daemon.connect() as client:
        client.conversations()
        status = client.status()
    (model,), (worker,) = status.models, status.workers
    assert [model.name] == wanted["model"]
    for setting in ("weights", "kv", "context"):
        assert getattr(model, setting) == wanted[setting]
    for setting in ("kernels", "threads", "decode_threads", "kv_tokens"):
        assert getattr(worker, setting) == wanted[setting]
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == int(wanted["socket_mode"], 8)
    for setting in ("state_dir", "cache_dir", "trace"):
        assert (daemon.folder / wanted[setting].removeprefix("~/")).exists(), setting
    page = {"Host": wanted["allow_host"][-1], "Origin": wanted["allow_origin"][-1]}
    assert [daemon.http("/v1/models", **page | sent)[0] for sent in (key, {})] == [200, 401]


def test_the_configuration_file_takes_effect(release, daemon):
    assert_in_effect(release, daemon)


def test_the_variables_take_effect(release, daemons):
    daemon = release.prepare(daemons)
    daemon.launch(environment=as_variables(release.settings) | {"HOME": daemon.folder})
    assert_in_effect(release, daemon.wait_ready())


def test_every_flag_is_accepted(release, daemon):
    assert_accepted_as_flags(daemon, release.settings)


@pytest.mark.compat
def test_every_choice_of_a_setting_is_accepted(release, daemon):
    choices = release.command_lines.CHOICES
    for place in range(max(map(len, choices.values()))):
        chosen = {key: values[place % len(values)] for key, values in choices.items()}
        assert_accepted_as_flags(daemon, release.settings | chosen)


@pytest.mark.compat
@for_each("key", lambda release: sorted({"config", *release.settings} - FREE_TEXT))
def test_a_variable_is_read(release, daemon, key):
    """A daemon ignores a variable that it does not know, so it must refuse a bad value."""
    variables = as_variables(release.settings | {key: "neither-a-value-nor-a-file"})
    ran = commands.run_beside(daemon, "laneway serve", **variables)
    assert ran.returncode == BAD_SETTING, ran.stderr
