"""Daemons of tiny models, each test's with a cache folder of its own."""

import pytest

from tests.support import tiny
from tests.support.daemons import Daemons


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("disk")
    names = {"hybrid": "qwen3_5_moe", "windows": "gemma4"}
    dense = tiny.write_checkpoint(root / "dense", max_position_embeddings=8192)
    return {"dense": dense} | {
        kind: tiny.copy_with_long_context(name, root / kind) for kind, name in names.items()
    }


@pytest.fixture
def daemons(models, tmp_path):
    with Daemons(models["dense"], tmp_path / "cache", disk_cache=1, lanes=4) as daemons:
        yield daemons
