"""An architecture lays out its forward pass as a graph of operations.

A graph holds no weights. The packer reads from it which tensors to convert, and the native engine
which operations to run.
"""

import hashlib
from array import array
from dataclasses import dataclass, replace

from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.kernels.binding import BLOCK, HEAD_DIM_MULTIPLE, MAX_HEAD_DIM, OpKind


@dataclass(frozen=True, eq=False)
class Rows:
    """This stands for one activation buffer in a `Graph`, with `width` floats for each token.

    It holds no data, and is compared by identity. `Graph`'s methods take and return these, and
    `BoundGraph` gives each its memory.
    """

    width: int


@dataclass(frozen=True)
class Matrix:
    """This names a weight matrix in a `Graph`, and gives its shape but not its values.

    It may stack several checkpoint modules, such as q_proj, k_proj and v_proj, so that one product
    computes them all.
    """

    parts: tuple[tuple[str, int], ...]  # a module's name, and its rows
    columns: int
    bias: bool = False
    sensitive: bool = False  # an embedding or head, which takes no column gains

    @property
    def name(self) -> str:
        """Return the name of the first stacked checkpoint module, which identifies the matrix."""
        return self.parts[0][0]

    @property
    def rows(self) -> int:
        """Return the number of outputs of all the stacked modules together."""
        return sum(rows for _, rows in self.parts)


@dataclass(frozen=True)
class Vector:
    """This names a one-dimensional checkpoint tensor in a `Graph`, such as a norm's weight.

    The packer stores it in float32, with `offset` added to every value.
    """

    name: str
    width: int
    offset: float  # added to every value when it is packed


@dataclass(frozen=True)
class Heads:
    """This is an attention layer's shape: `queries` query heads and `kv` KV heads, of size `dim`.

    Making one raises LoadError if the counts conflict, and Unsupported if no kernel runs that size.
    """

    queries: int
    kv: int
    dim: int

    def __post_init__(self) -> None:
        if self.queries % self.kv:
            raise LoadError(
                f"{self.queries} attention heads cannot share {self.kv} key-value heads"
            )
        if self.dim % HEAD_DIM_MULTIPLE or not 0 < self.dim <= MAX_HEAD_DIM:
            raise Unsupported(
                f"a head size of {self.dim} is not a multiple of {HEAD_DIM_MULTIPLE} "
                f"up to {MAX_HEAD_DIM}"
            )


@dataclass(frozen=True)
class Op:
    """This describes one operation in a `Graph`, such as a norm, with its buffers and weights.

    `kind` decides which of the other fields apply. `BoundGraph` turns it into a `COp` for C to run.
    """

    kind: OpKind
    out: Rows
    input: Rows | None = None
    matrix: Matrix | None = None
    vector: Vector | tuple[float, ...] | None = None
    scalar: float = 0.0
    accumulate: bool = False
    heads: Heads | None = None
    columns: range | None = None  # a norm's: where each of its pieces starts
    window: int | None = None
    wanted_only: bool = False  # attention: skip the rows whose logits are not wanted


class Graph:
    """A graph describes a model's forward pass as a list of `Op`s, and computes nothing.

    An architecture's `forward` builds it by calling `embed`, `matmul` and so on. The packer reads
    from it which tensors to convert, and the native engine which operations to run.
    """

    def __init__(self, context: int, *, norm_epsilon: float, norm_offset: float = 0.0) -> None:
        """Start an empty graph for a model that was trained on `context` positions.

        Every norm multiplies by `norm_offset` plus its stored weight.
        """
        self.context = context
        self._norm_epsilon, self._norm_offset = norm_epsilon, norm_offset
        self.ops: list[Op] = []

    @property
    def vocabulary(self) -> int:
        """Return the number of tokens in the vocabulary, which is the width of the logits."""
        return self.ops[-1].out.width

    @property
    def matrices(self) -> list[Matrix]:
        """Return every weight matrix once, in the order of their last use.

        That is the order in which a step reads them from memory.
        """
        return list(dict.fromkeys(op.matrix for op in reversed(self.ops) if op.matrix))[::-1]

    @property
    def multiplied_matrices(self) -> list[Matrix]:
        """Return the matrices that are multiplied by, and so are read whole at every step.

        Any other matrix is an embedding table, in which rows are only looked up.
        """
        return [op.matrix for op in self.ops if op.kind == OpKind.MATMUL and op.matrix]

    @property
    def vectors(self) -> list[Vector]:
        """Return the one-dimensional checkpoint tensors that the operations use."""
        return [op.vector for op in self.ops if isinstance(op.vector, Vector)]

    @property
    def attention_layers(self) -> list[Heads]:
        """Return the head counts and head size of each attention layer, in order."""
        return [op.heads for op in self.ops if op.kind == OpKind.ATTENTION and op.heads]

    def digest(self) -> str:
        """Return a hash of the graph's structure, which leaves out the values of the weights.

        It covers each operation's settings, and which activation buffers it reads and writes.
        """
        numbers: dict[Rows | None, int] = {}  # rows of one width differ only by identity
        described = []
        for op in self.ops:
            wiring = [numbers.setdefault(rows, len(numbers)) for rows in (op.input, op.out)]
            fields = vars(op) | {"kind": op.kind.name}
            if isinstance(op.vector, tuple):  # as C gets them, since libms differ in a last bit
                fields["vector"] = array("f", op.vector).tobytes()
            described.append((wiring, *fields.values()))
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def _add(self, op: Op) -> Rows:
        """Append an operation, and return its output buffer.

        Raise Unsupported if it has a matrix whose columns are not a multiple of `BLOCK`.
        """
        if op.matrix and op.matrix.columns % BLOCK:
            raise Unsupported(
                f"{op.matrix.name} has {op.matrix.columns} inputs, not a multiple of {BLOCK}"
            )
        self.ops.append(op)
        return op.out

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        """Add a lookup of each token's row in an embedding table, multiplied by `scale`."""
        return self._add(Op(OpKind.EMBED, Rows(table.columns), matrix=table, scalar=scale))

    def angles(self, frequencies: tuple[float, ...], scale: float = 1.0) -> Rows:
        """Add an operation that gives each position's cosines and sines, times `scale`.

        `rope` turns the first two dimensions of a head for each frequency, and leaves any others.
        """
        out = Rows(2 * len(frequencies))
        return self._add(Op(OpKind.ANGLES, out, vector=frequencies, scalar=scale))

    def norm(self, x: Rows, module: str, *, add_to: Rows | None = None) -> Rows:
        """Add an RMS norm of the activations `x` with `module`'s weight, and return its output.

        The output is a new activation buffer, or is added into `add_to`.
        """
        out = add_to or Rows(x.width)
        return self._add_norm(out, x, module, range(0, x.width, x.width), accumulate=bool(add_to))

    def norm_heads(self, qkv: Rows, heads: Heads, query_module: str, key_module: str) -> None:
        """Add an RMS norm of each query head and each key head, in place."""
        keys_at = heads.queries * heads.dim
        self._add_norm(qkv, qkv, query_module, range(0, keys_at, heads.dim))
        self._add_norm(
            qkv, qkv, key_module, range(keys_at, keys_at + heads.kv * heads.dim, heads.dim)
        )

    def _add_norm(
        self, out: Rows, x: Rows, module: str, columns: range, *, accumulate: bool = False
    ) -> Rows:
        """Add an RMS norm of each `columns.step` values of `x` that start at one of `columns`."""
        weight = Vector(f"{module}.weight", columns.step, self._norm_offset)
        return self._add(
            Op(
                OpKind.NORM,
                out,
                x,
                vector=weight,
                scalar=self._norm_epsilon,
                accumulate=accumulate,
                columns=columns,
            )
        )

    def matmul(
        self, x: Rows, modules: dict[str, int], *, bias: bool = False, add_to: Rows | None = None
    ) -> Rows:
        """Add a product of `x` with the weights of `modules`, and return its output.

        `modules` maps each checkpoint module's name to its output width, and their outputs lie side
        by side. They go to a new activation buffer, or are added into `add_to`.
        """
        matrix = Matrix(tuple(modules.items()), x.width, bias)
        return self._add(
            Op(OpKind.MATMUL, add_to or Rows(matrix.rows), x, matrix, accumulate=bool(add_to))
        )

    def rope(self, qkv: Rows, angles: Rows, heads: Heads) -> None:
        """Add rotary position embedding, which rotates the queries and keys in place."""
        self._add(Op(OpKind.ROPE, qkv, angles, heads=heads))

    def attention(
        self, qkv: Rows, heads: Heads, *, window: int | None = None, scale: float | None = None
    ) -> Rows:
        """Add a layer of causal attention, which also stores its keys and values in the cache.

        With a `window`, a query sees that many positions, its own included.
        """
        out, scale = Rows(heads.queries * heads.dim), scale or heads.dim**-0.5
        return self._add(Op(OpKind.ATTENTION, out, qkv, scalar=scale, heads=heads, window=window))

    def gated_silu(self, gate_up: Rows) -> Rows:
        """Add an operation that multiplies the SiLU of a row's first half by its second half."""
        return self._add(Op(OpKind.SILU, Rows(gate_up.width // 2), gate_up))

    def gated_gelu(self, gate_up: Rows) -> Rows:
        """Add an operation that multiplies the GELU of a row's first half by its second half.

        It uses GELU's tanh approximation.
        """
        return self._add(Op(OpKind.GELU, Rows(gate_up.width // 2), gate_up))

    def logits(self, x: Rows, head: Matrix) -> None:
        """Finish the graph with the product by `head` that gives the logits.

        Once the last layer's keys and values are stored, only tokens whose logits are wanted
        matter. So this also inserts SELECT operations there, which discard the other tokens'
        activations.
        """
        self._add(Op(OpKind.MATMUL, Rows(head.rows), x, head))
        last = max(i for i, op in enumerate(self.ops) if op.kind == OpKind.ATTENTION)
        before, attention, after = self.ops[:last], self.ops[last], self.ops[last + 1 :]
        used = {rows for op in after for rows in (op.input, op.out)}
        live = dict.fromkeys(op.out for op in [*before, attention] if op.out in used)
        selects = [Op(OpKind.SELECT, rows) for rows in live]
        self.ops = [*before, replace(attention, wanted_only=True), *selects, *after]
