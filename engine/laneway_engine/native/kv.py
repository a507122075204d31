"""The memory of the KV cache."""

import mmap
from contextlib import suppress

import numpy as np

from laneway_engine.kernels.binding import PAGE_TOKENS
from laneway_engine.models.graph import Graph

_HALF_BYTES = 2


def kv_bytes_per_token(graph: Graph) -> int:
    return sum(2 * heads.kv * heads.dim * _HALF_BYTES for heads in graph.attention_layers)


class KVStore:
    """[layer][KV head][page], so that a head's consecutive pages are one stream to read.

    The kernel provides each piece when it is first written.
    """

    def __init__(self, graph: Graph, pages: int) -> None:
        layers = graph.attention_layers
        memory = mmap.mmap(-1, pages * PAGE_TOKENS * kv_bytes_per_token(graph), mmap.MAP_PRIVATE)
        with suppress(OSError):  # a kernel without huge pages refuses the advice
            memory.madvise(mmap.MADV_NOHUGEPAGE)  # or one token would touch 2 MB for every head
        self.pages = pages
        self._halves = np.frombuffer(memory, np.uint16).reshape(
            len(layers), layers[0].kv, pages, -1
        )

    def layer_address(self, layer: int) -> int:
        return int(self._halves[layer].ctypes.data)

    def copy_page(self, source: int, target: int) -> None:
        self._halves[:, :, target] = self._halves[:, :, source]
