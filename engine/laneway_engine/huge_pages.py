"""Weights are best mapped with the operating system's huge memory pages.

Every step reads all the weights, and small memory pages would evict all else from the TLB.
"""

import mmap
from contextlib import suppress

_MADV_COLLAPSE = 25


def ask_for_huge_pages(file: mmap.mmap, start: int, end: int) -> None:
    """Ask Linux to back a byte range of a mapped file with huge memory pages, if it can.

    The request reads that range in, and its effect lasts for later mappings of the file.
    """
    with suppress(OSError):  # not every kernel and file system can
        file.madvise(_MADV_COLLAPSE, start, end - start)
