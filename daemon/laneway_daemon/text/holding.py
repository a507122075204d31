"""The end of a streaming text must be held back while it may be the start of a marker."""


def possible_start(text: str, marker: str) -> int:
    """Return where the longest end of `text` that begins `marker` starts, or else `len(text)`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
