"""A cache's shape says what each layer keeps for a sequence, and how many bytes that takes."""

from collections.abc import Iterator
from math import inf

import numpy as np

from laneway_abi.processes.plans import StateCost
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.kernels.binding import BLOCK, PAGE_TOKENS, OpKind
from laneway_engine.models.operations import KVLayer, Op

# A large key bias, as Qwen2.5 has in a few layers, would drown the rest of a key in rounding error.
# A layer with more gets the first type that allows it.
_LARGEST_KEY_BIAS = {"q8": 16, "q16": 16, "f16": 128, "f32": inf}


class CacheShape:
    """This divides a model's KV layers into `whole` ones and `windowed` ones, with their types.

    A windowed layer keeps only its last `window` positions. If every layer has a window, they are
    all kept whole instead, since a copy of the last positions would be as large as what it saves.
    """

    def __init__(self, weights: PackedWeights, kv_type: str, context: int) -> None:
        graph, self.kv_type = weights.layout.graph, kv_type
        layers = graph.kv_layers
        self.whole = [layer for layer in layers if (layer.window or context) >= context] or layers
        self.windowed = [layer for layer in layers if layer not in self.whole]
        self.window = max((layer.window or 0 for layer in self.windowed), default=0)
        self.types = dict.fromkeys(layers, kv_type)
        for layer, bias in _key_biases(weights):
            if bias > _LARGEST_KEY_BIAS[kv_type]:
                self.types[layer] = next(name for name, n in _LARGEST_KEY_BIAS.items() if n >= bias)
        self.state_bytes = 4 * graph.state_floats
        self.page_bytes = self.bytes_of_page(self.whole)
        self.cost = StateCost(
            -(-self.state_bytes // self.page_bytes),
            self.window and self.window // PAGE_TOKENS + 2,
            self.bytes_of_page(self.windowed) / self.page_bytes,
        )

    def head_bytes(self, layer: KVLayer) -> int:
        """Return the bytes of one head's keys and values in one page, with any scales."""
        dim = layer.dim
        each = {
            "f32": 4 * dim,
            "f16": 2 * dim,
            "q16": 2 * dim + 4,
            "q8": dim + 4 * -(-dim // BLOCK),
        }
        return 2 * PAGE_TOKENS * each[self.types[layer]]

    def bytes_of_page(self, layers: list[KVLayer]) -> int:
        """Return the bytes of one page of these layers."""
        return sum(layer.heads * self.head_bytes(layer) for layer in layers)


def _key_biases(weights: PackedWeights) -> Iterator[tuple[KVLayer, float]]:
    """Yield each layer whose keys come straight from a product with a bias, and its largest."""
    product: Op | None = None
    for op in weights.layout.graph.ops:
        if op.kind == OpKind.MATMUL:
            product = op
        elif op.kind == OpKind.STORE_KV and product and product.matrix and product.matrix.bias:
            keys = op.inputs[0]
            if product.out and keys.buffer is product.out.buffer:
                bias = np.frombuffer(weights.bias(product.matrix), np.float32)
                assert isinstance(op.cache, KVLayer)
                yield op.cache, float(np.abs(bias[keys.start :][: keys.width]).max())
