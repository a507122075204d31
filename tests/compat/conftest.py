"""Gives the tests each recorded release in turn, and one daemon that has that release's files."""

import pytest

from tests.compat.releases import RELEASES, launch
from tests.support.daemons import Daemons


@pytest.fixture(scope="session", params=RELEASES, ids=str)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def daemon_of():
    """Gives today's daemon, started once from a release's configuration, keys and state folder."""
    started = {}
    with Daemons(None, None) as daemons:

        def daemon_of(release):
            if release not in started:
                started[release] = daemon = release.prepare(daemons)
                release.restore_state(daemon.state_dir)
                launch(daemon)
            return started[release].wait_ready()

        yield daemon_of


@pytest.fixture
def daemon(daemon_of, release):
    return daemon_of(release)
