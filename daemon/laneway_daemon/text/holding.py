"""The end of a streaming text must be held back while it may be the start of a marker."""

from collections.abc import Sequence


def possible_start(text: str, marker: str) -> int:
    """Return the index from which the end of `text` could be an incomplete `marker`.

    Return `len(text)` if no end of it could be. A stream holds back the text from that index on.
    """
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


def find_marker(text: str, markers: Sequence[str]) -> tuple[int, str]:
    """Return the index and the text of the first of `markers` in `text`.

    If there is none, return "" with the index from which the end could be an incomplete one.
    """
    found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    if found:
        return min(found)
    return min((possible_start(text, marker) for marker in markers), default=len(text)), ""
