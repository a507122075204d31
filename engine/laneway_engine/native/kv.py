"""The KV cache keeps its keys and values in one anonymous memory mapping."""

import mmap
from contextlib import suppress

import numpy as np

from laneway_engine.kernels.binding import BLOCK, PAGE_TOKENS
from laneway_engine.models.graph import Graph


def kv_bytes_per_token(graph: Graph, kv_type: str) -> int:
    """Return the bytes of one token's keys and values over all the layers, with any scales."""

    def head_bytes(dim: int) -> int:
        return {"f32": 4 * dim, "f16": 2 * dim, "q8": dim + 4 * -(-dim // BLOCK)}[kv_type]

    return sum(2 * heads.kv * head_bytes(heads.dim) for heads in graph.attention_layers)


class KVStore:
    """This is the memory that holds the native engine's keys and values, divided into pages.

    `PagePool` tracks who holds each page. The layout is [layer][KV head][page], so that attention
    reads consecutive pages as one stream. Linux provides the memory only as it is first written.
    """

    def __init__(self, graph: Graph, pages: int, kv_type: str) -> None:
        self.pages, self.type = pages, kv_type
        self.size = pages * PAGE_TOKENS * kv_bytes_per_token(graph, kv_type)
        memory = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE)
        with suppress(OSError):  # a kernel without huge pages refuses the advice
            memory.madvise(mmap.MADV_NOHUGEPAGE)  # or one token would touch 2 MB for every head
        layers = graph.attention_layers
        self._bytes = np.frombuffer(memory, np.uint8).reshape(len(layers), layers[0].kv, pages, -1)

    def layer_address(self, layer: int) -> int:
        """Return the memory address at which one layer's keys and values start."""
        return int(self._bytes[layer].ctypes.data)

    def copy_page(self, source: int, target: int) -> None:
        """Copy the keys and values of one page to another, in every layer and head."""
        self._bytes[:, :, target] = self._bytes[:, :, source]
