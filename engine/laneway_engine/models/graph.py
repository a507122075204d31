"""The vocabulary in which a model lays out its forward pass.

A graph holds no numbers. The packer reads from it which tensors to convert, and the native engine
which operations to run.
"""

from dataclasses import dataclass

from laneway_engine.contract import LoadError
from laneway_engine.kernels.binding import BLOCK, MAX_HEAD_DIM, PANEL, OpKind


@dataclass(frozen=True, eq=False)
class Rows:
    """One float32 row for each token of a step."""

    width: int


@dataclass(frozen=True)
class Matrix:
    """Checkpoint modules whose weights are stacked, so that one pass computes them all."""

    parts: tuple[tuple[str, int], ...]  # a module's name, and its rows
    columns: int
    bias: bool = False
    sensitive: bool = False  # an embedding or head, which never has fewer than 8 bits

    @property
    def name(self) -> str:
        return self.parts[0][0]

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int

    def __post_init__(self) -> None:
        if self.queries % self.kv:
            raise LoadError(
                f"{self.queries} attention heads cannot share {self.kv} key-value heads"
            )
        if self.dim % PANEL or self.dim > MAX_HEAD_DIM:
            raise LoadError(
                f"a head size of {self.dim} is not a multiple of {PANEL} up to {MAX_HEAD_DIM}"
            )


@dataclass(frozen=True)
class Op:
    kind: OpKind
    out: Rows
    input: Rows | None = None
    matrix: Matrix | None = None
    vector: str | tuple[float, ...] | None = None  # a checkpoint tensor's name, or constants
    scalar: float = 0.0
    accumulate: bool = False
    heads: Heads | None = None


class Graph:
    def __init__(self, context: int) -> None:
        self.context = context
        self.ops: list[Op] = []

    @property
    def vocabulary(self) -> int:
        return self.ops[-1].out.width

    @property
    def matrices(self) -> list[Matrix]:
        """In the order of their last use, which is the order in which a step streams them."""
        return list(dict.fromkeys(op.matrix for op in reversed(self.ops) if op.matrix))[::-1]

    @property
    def vectors(self) -> dict[str, int]:
        return {op.vector: op.out.width for op in self.ops if isinstance(op.vector, str)}

    @property
    def attention_layers(self) -> list[Heads]:
        return [op.heads for op in self.ops if op.kind == OpKind.ATTENTION and op.heads]

    def _add(self, op: Op) -> Rows:
        if op.matrix and op.matrix.columns % BLOCK:
            raise LoadError(
                f"{op.matrix.name} has {op.matrix.columns} inputs, not a multiple of {BLOCK}"
            )
        self.ops.append(op)
        return op.out

    def embed(self, table: Matrix) -> Rows:
        return self._add(Op(OpKind.EMBED, Rows(table.columns), matrix=table))

    def angles(self, frequencies: tuple[float, ...]) -> Rows:
        """The cosines and sines of each token's position, for `rope`."""
        return self._add(Op(OpKind.ANGLES, Rows(2 * len(frequencies)), vector=frequencies))

    def norm(self, x: Rows, module: str, epsilon: float) -> Rows:
        return self._add(
            Op(OpKind.NORM, Rows(x.width), x, vector=f"{module}.weight", scalar=epsilon)
        )

    def matmul(
        self, x: Rows, modules: dict[str, int], *, bias: bool = False, add_to: Rows | None = None
    ) -> Rows:
        """The modules' outputs side by side."""
        matrix = Matrix(tuple(modules.items()), x.width, bias)
        return self._add(
            Op(OpKind.MATMUL, add_to or Rows(matrix.rows), x, matrix, accumulate=bool(add_to))
        )

    def rope(self, qkv: Rows, angles: Rows, heads: Heads) -> None:
        """Turns the queries and keys in place."""
        self._add(Op(OpKind.ROPE, qkv, angles, heads=heads))

    def attention(self, qkv: Rows, heads: Heads) -> Rows:
        """Stores the keys and values in a layer of the cache, and attends causally."""
        out = Rows(heads.queries * heads.dim)
        return self._add(Op(OpKind.ATTENTION, out, qkv, scalar=heads.dim**-0.5, heads=heads))

    def gated_silu(self, gate_up: Rows) -> Rows:
        return self._add(Op(OpKind.GATE, Rows(gate_up.width // 2), gate_up))

    def logits(self, x: Rows, head: Matrix) -> Rows:
        """The last operation. It runs only for the rows whose logits are wanted."""
        wanted = self._add(Op(OpKind.SELECT, Rows(x.width), x))
        return self._add(Op(OpKind.MATMUL, Rows(head.rows), wanted, head))
