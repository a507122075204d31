"""A tiny model that reasons and fills in the middle, behind HTTP."""

import pytest

from tests.support import tiny
from tests.support.daemons import ANY_PORT, Daemons
from tests.support.scripted import TAGS, TEMPLATE


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("agent"), template=TEMPLATE, tags=TAGS)


@pytest.fixture(scope="session")
def daemon(model, cache_dir):
    with Daemons(model, cache_dir) as daemons:
        yield daemons.start(http=ANY_PORT)


@pytest.fixture
def client(daemon):
    with daemon.connect() as client:
        yield client
