"""Sizes and counts are written for people here."""


def format_count(count: int) -> str:
    """Return a number of parameters as models' names give it, such as 135M or 1.7B."""
    for unit, size in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= size:
            return f"{count / size:.{int(count < 100 * size)}f}{unit}"
    return str(count)


def format_bytes(count: int) -> str:
    """Return a size in decimal units, such as 270 MB or 1.8 GB."""
    text = format_count(count)
    return f"{text} B" if text.isdigit() else f"{text[:-1]} {text[-1].replace('B', 'G')}B"
