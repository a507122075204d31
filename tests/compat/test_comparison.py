"""The comparison lets additions pass, and names whatever else has changed."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal

import pytest

from tests.compat.comparison import condensed, losses, shape
from tests.compat.python_names import describe_package
from tests.compat.releases import FOLDER, RELEASES

Mode = Literal["a", "b"]


def released(text: str, count: int = 1, *, mode: Mode = "a") -> str: ...
def extended(text: str = "", count: float | int = 1, more: int = 0, mode: Mode = "a") -> str: ...
def renamed(words: str = "", count: int = 1, *, mode: Mode = "a") -> str: ...
def reordered(text: str, mode: Mode = "a", count: int = 1) -> str: ...
def redefaulted(text: str, count: int = 2, *, mode: Mode = "a") -> str: ...
def demanding(text: str, count: int = 1, *, mode: Mode = "a", more: int) -> str: ...
def narrowed(text: str, count: int = 1, *, mode: Literal["a"] = "a") -> str: ...
def retyped(text: str, count: int = 1, *, mode: Mode = "a") -> str | None: ...


def record(**defaults):
    return dataclass(
        type("Record", (), {"__annotations__": dict.fromkeys(defaults, int)} | defaults)
    )


def described(value):
    return describe_package(SimpleNamespace(__all__=["name"], name=value))


def test_there_is_a_release_to_compare_with():
    assert FOLDER / "0.1.0" in [release.folder for release in RELEASES]


@pytest.mark.parametrize(
    ("then", "now", "found"),
    [
        (released, extended, []),
        (released, renamed, ["name > parameters > text is gone"]),
        (released, reordered, ["name > parameters > count > position was 1 and is now 2"]),
        (released, redefaulted, ["name > parameters > count > default was '1' and is now '2'"]),
        (released, demanding, ["name > required now includes more"]),
        (released, narrowed, ["name > parameters > mode > takes has lost 'b'"]),
        (released, retyped, ["name > gives now includes None"]),
        (record(a=0), record(a=0, b=0), []),
        (record(a=0), record(b=0, a=0), ["name > fields > a > position was 0 and is now 1"]),
    ],
)
def test_a_python_name_may_only_gain(then, now, found):
    assert losses(described(then), described(now)) == found


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (
            {"type": "new", "unused": "filled", "content": [{"type": "a", "n": 2}, {"type": "b"}]},
            [],
        ),
        ({"content": [{"type": "a"}]}, ["content[a].n is gone"]),
        ({"content": []}, ["content[a].n is gone", "content[a].type is gone"]),
        ({"count": "1"}, ["count was 'int' and is now 'str'"]),
        ({"role": "model"}, ["role was \"'user'\" and is now \"'model'\""]),
    ],
)
def test_an_answer_may_only_gain(change, found):
    answer = {"count": 1, "role": "user", "unused": None, "content": [{"type": "a", "n": 1}]}
    assert losses(condensed(shape([answer])), shape([answer | change])) == found
