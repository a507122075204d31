"""Ollama's `keep_alive` is a number of seconds, or a duration as Go writes one, such as 1h30m."""

import re

from laneway_abi.errors import InvalidRequest

_UNIT_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_TERM = re.compile(rf"{_NUMBER}(ns|us|µs|ms|s|m|h|$)", re.ASCII)
_FOREVER_S = 1e9


def read_keep_alive(value: object) -> float | None:
    """Return `keep_alive` in seconds, with -1 for any negative one, or None if it is not given."""
    if value is None or value == "":
        return None
    if isinstance(value, str) and len(value) < 100:
        terms = value[value.startswith(("-", "+")) :]
        if terms and not _TERM.sub("", terms):
            seconds = sum(float(number) * _UNIT_S[unit] for number, unit in _TERM.findall(terms))
            value = -seconds if value.startswith("-") else seconds
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidRequest.of_field(
            "keep_alive", 'give seconds, or a duration such as "5m"; 0 unloads, and -1 never does'
        )
    return float(value) if 0 <= value <= _FOREVER_S else -1.0
