"""Finds the recorded releases, and starts a daemon among the files that one of them left."""

import json
import os
import runpy
import shutil
import sqlite3
import tomllib
from contextlib import closing
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import tiny

FOLDER = Path(__file__).parent
RECORDED_UID = 1000  # stands for the user who owns the stored state
_TEMPLATE = tiny.TEMPLATE + "{{ '<think>' if enable_thinking else '<think></think>' }}"
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# An empty list gives no flag, which leaves these to the configuration or the environment.
_NO_FLAGS = {name: [] for name in ("model", "socket", "state_dir", "cache_dir")}


class Release:
    """One release's folder."""

    def __init__(self, version):
        self.version, self.folder = version, FOLDER / version

    def __repr__(self):
        return self.version

    def record(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    @cached_property
    def settings(self):
        return tomllib.loads((self.folder / "laneway.toml").read_text())

    @cached_property
    def program(self):
        return self._load("program.py")

    @cached_property
    def command_lines(self):
        return self._load("command_lines.py")

    @cached_property
    def http_requests(self):
        return self._load("http_requests.py")

    def prepare(self, daemons, **model_changes):
        """Return a daemon that is not yet running. Its folder has what laneway.toml names."""
        daemon = daemons.prepare(**_NO_FLAGS)
        tiny.write_checkpoint(
            daemon.folder / "model", template=_TEMPLATE, tags=_TAGS, **model_changes
        )
        for name in ("laneway.toml", "api-keys", "steer.wasm"):
            shutil.copy(self.folder / name, daemon.folder)
        return daemon

    def restore_state(self, state_dir):
        """Put back the state folder that the release wrote, as if this user had owned it."""
        recorded, uid = self.folder / "state", os.getuid()
        shutil.copytree(
            recorded / f"controllers/uid-{RECORDED_UID}", state_dir / f"controllers/uid-{uid}"
        )
        dump = (recorded / "conversations.sql").read_text("utf-8")
        with closing(sqlite3.connect(state_dir / "conversations.sqlite3")) as store:
            store.executescript(dump.replace(f"'uid:{RECORDED_UID}'", f"'uid:{uid}'"))

    def _load(self, name):
        return SimpleNamespace(**runpy.run_path(str(self.folder / name)))


def launch(daemon, **flags):
    """Start a prepared daemon from the release's configuration, with its folder as its home."""
    return daemon.launch(environment={"HOME": daemon.folder}, config="~/laneway.toml", **flags)


RELEASES = [Release(path.name) for path in sorted(FOLDER.glob("[0-9]*"))]


def for_each(name, items_of):
    """Run a test for each release, and each item that `items_of` finds in that release."""
    pairs = [(release, item) for release in RELEASES for item in items_of(release)]
    return pytest.mark.parametrize(
        ("release", name), pairs, ids=lambda value: getattr(value, "__name__", str(value))
    )
