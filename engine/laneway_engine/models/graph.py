"""A graph is a model's forward pass as a list of operations.

It holds no weights. The packer reads from it which tensors to convert, and the native engine which
operations to run.
"""

import hashlib
from array import array
from dataclasses import dataclass

from laneway_abi.pooling import Pooling
from laneway_engine.kernels.binding import OpKind
from laneway_engine.models.operations import Buffer, KVLayer, Matrix, Op, Rows, StateLayer, Vector


@dataclass
class Graph:
    """This holds the `Op`s that a `GraphBuilder` laid out, and says what they need.

    `context` is the number of positions that the model was trained on. A graph ends in logits, or
    with a `pooling` in one row for each input. With `whole_inputs`, it keeps no KV between steps.
    """

    ops: list[Op]
    context: int
    pooling: Pooling | None = None
    whole_inputs: bool = False

    @property
    def head(self) -> Matrix:
        """Return the last matrix, which gives any logits."""
        return next(op.matrix for op in reversed(self.ops) if op.matrix)

    @property
    def vocabulary(self) -> int:
        """Return the number of tokens in the vocabulary, which is the width of any logits."""
        return next(op.matrix.rows for op in self.ops if op.matrix and op.kind == OpKind.EMBED)

    @property
    def output(self) -> Rows:
        """Return the activations that hold the logits or the pooled rows."""
        assert self.ops[-1].out
        return self.ops[-1].out

    @property
    def matrices(self) -> list[Matrix]:
        """Return every weight matrix once, in the order of their last use.

        That is the order in which a step reads them from memory.
        """
        return list(dict.fromkeys(op.matrix for op in reversed(self.ops) if op.matrix))[::-1]

    @property
    def multiplied_matrices(self) -> dict[Matrix, int]:
        """Return the matrices that are multiplied by, each with how many experts a token uses.

        That is 1 for a dense matrix. Any other matrix is an embedding table, in which rows are only
        looked up.
        """
        products = (op for op in self.ops if op.kind == OpKind.MATMUL)
        return {op.matrix: op.inputs[0].buffer.chosen or 1 for op in products if op.matrix}

    @property
    def vectors(self) -> list[Vector]:
        """Return the small checkpoint tensors that the operations use."""
        return [vector for op in self.ops for vector in op.vectors if isinstance(vector, Vector)]

    @property
    def kv_layers(self) -> list[KVLayer]:
        """Return each layer that stores keys and values, in order."""
        return list(dict.fromkeys(op.cache for op in self.ops if isinstance(op.cache, KVLayer)))

    @property
    def state_floats(self) -> int:
        """Return the size of a sequence's recurrent state, which is 0 if the model has none."""
        return sum(op.cache.size for op in self.ops if isinstance(op.cache, StateLayer))

    def digest(self) -> str:
        """Return a hash of the graph's structure, which leaves out the values of the weights.

        It covers each operation's settings, and which activation buffers it reads and writes.
        """
        numbers: dict[Buffer, int] = {}  # buffers of one width differ only by identity
        described = []
        for op in self.ops:
            wiring = [numbers.setdefault(rows.buffer, len(numbers)) for rows in op.operands]
            # Constants are hashed as C gets them, since libms differ in a last bit.
            vectors = [array("f", v) if isinstance(v, tuple) else v for v in op.vectors]
            fields = vars(op) | {"kind": op.kind.name, "vectors": vectors}
            described.append((wiring, *fields.values()))
        return hashlib.sha256(repr(described).encode()).hexdigest()
