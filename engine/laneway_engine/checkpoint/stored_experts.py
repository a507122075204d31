"""Safetensors checkpoints store a layer's experts in several ways, and a graph knows only one."""

import re
from collections.abc import Container
from typing import NamedTuple

_EXPERTS = re.compile(r"(.+)\.experts\.(gate|up|down)_proj\.(weight|bias)")
_GRANITE_NAMES = {"gate_up": "input_linear", "down": "output_linear"}


class StoredRows(NamedTuple):
    """This says where the rows of a tensor, or of one expert's part of it, lie in a checkpoint."""

    name: str
    shape: tuple[int, ...]  # of the stored tensor, before any transposing
    leading: tuple[int | slice, ...]  # the indices before the rows', such as the expert's
    rows: range  # the stored row of each of its rows
    transposed: bool = False


def find_expert(
    name: str, shape: tuple[int, ...], expert: int, stored: Container[str], *, is_gpt_oss: bool
) -> StoredRows:
    """Return where an expert's part of a graph's tensor is, among the `stored` names.

    Either each expert has its own tensors, or one tensor has all their gates and ups, and another
    all their downs. gpt-oss also transposes those, and has the rows of gate and up take turns.
    """
    match = _EXPERTS.fullmatch(name)
    assert match
    (owner, part, parameter), (experts, rows, *columns) = match.groups(), shape
    if f"{owner}.experts.0.{part}_proj.{parameter}" in stored:
        own = f"{owner}.experts.{expert}.{part}_proj.{parameter}"
        return StoredRows(own, shape[1:], (), range(rows))
    fused, total = ("down", rows) if part == "down" else ("gate_up", 2 * rows)
    places = range(rows, total) if part == "up" else range(rows)
    name = f"{owner}.experts.{fused}_proj" + "_bias" * (parameter == "bias")
    if is_gpt_oss:
        places = range(part == "up", total, total // rows)
    elif (granites := f"{owner}.{_GRANITE_NAMES[fused]}.weight") in stored:
        name = granites
    return StoredRows(name, (experts, total, *columns), (expert,), places, is_gpt_oss)
