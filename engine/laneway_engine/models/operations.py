"""These records describe a graph's operations, and the weights and memory that they use."""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod

from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.kernels.binding import (
    HEAD_DIM_MULTIPLE,
    MAX_HEAD_DIM,
    Activation,
    Lookup,
    OpKind,
    Pool,
)


@dataclass(frozen=True, eq=False)
class Buffer:
    """This stands for one array of activations, with `width` floats in each row.

    It holds no data, and is compared by identity. `BoundGraph` gives each its memory.
    """

    width: int
    chosen: int = 0  # with experts, each token has a row for each of this many


@dataclass(frozen=True)
class Rows:
    """This is some columns of a `Buffer`, which is what a `GraphBuilder` takes and returns.

    The columns are `pieces` of `size` floats, such as heads, which start `spacing` apart.
    """

    buffer: Buffer
    start: int
    size: int
    pieces: int = 1
    spacing: int = 0

    @staticmethod
    def new(width: int, chosen: int = 0) -> "Rows":
        """Return all the columns of a new buffer."""
        return Rows(Buffer(width, chosen), 0, width)

    @property
    def width(self) -> int:
        """Return the number of floats in all the pieces together."""
        return self.pieces * self.size

    def split(self, *sizes: int) -> list["Rows"]:
        """Divide each piece into consecutive parts of these sizes, and return each part."""
        starts = accumulate(sizes, initial=self.start)
        return [replace(self, start=at, size=n) for at, n in zip(starts, sizes, strict=False)]

    def halves(self) -> list["Rows"]:
        """Return the first half of each piece, and the second."""
        return self.split(self.size // 2, self.size // 2)

    def in_pieces(self, size: int) -> "Rows":
        """Return the same consecutive columns, as pieces of `size`."""
        return replace(self, size=size, pieces=self.width // size, spacing=size)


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
    exact: bool = False  # a router or another small matrix, which is never rounded
    experts: int = 0  # if any, each has a matrix of this shape

    @property
    def name(self) -> str:
        """Return the name of the first stacked checkpoint module, which identifies the matrix."""
        return self.parts[0][0]

    @property
    def rows(self) -> int:
        """Return the number of outputs of all the stacked modules together."""
        return sum(rows for _, rows in self.parts)

    def shape_of(self, *sizes: int) -> tuple[int, ...]:
        """Return the shape of a checkpoint's tensor of these sizes, with any experts first."""
        return (self.experts, *sizes) if self.experts else sizes


@dataclass(frozen=True)
class Vector:
    """This names a small checkpoint tensor in a `Graph`, such as a norm's weight.

    The packer stores it in float32 and transposed, with `offset` added to every value.
    """

    name: str
    shape: tuple[int, ...]
    offset: float = 0.0

    @property
    def size(self) -> int:
        """Return the number of its values."""
        return prod(self.shape)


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

    def projections(self, attention: str, letters: str = "qkv") -> dict[str, int]:
        """Return the names and output widths of a layer's query, key and value projections."""
        counts = {"q": self.queries, "k": self.kv, "v": self.kv}
        return {f"{attention}.{letter}_proj": counts[letter] * self.dim for letter in letters}

    def split(self, qkv: Rows) -> list[Rows]:
        """Return the query, key and value heads of the projections' joint output."""
        widths = (count * self.dim for count in (self.queries, self.kv, self.kv))
        return [part.in_pieces(self.dim) for part in qkv.split(*widths)]


@dataclass(frozen=True)
class KVLayer:
    """This kind of cache holds a layer's keys and values, for `heads` heads of size `dim`.

    With a `window`, a query sees that many positions, its own included.
    """

    index: int
    heads: int
    dim: int
    window: int | None


@dataclass(frozen=True)
class StateLayer:
    """This kind of cache is a layer's part of a recurrent state: `size` floats from `offset` on."""

    offset: int
    size: int


@dataclass(frozen=True)
class Op:
    """This describes one operation in a `Graph`, such as a norm, with its buffers and weights.

    `kind` decides which of the other fields apply. `BoundGraph` turns it into a `COp` for C to run.
    """

    kind: OpKind
    out: Rows | None
    inputs: tuple[Rows, ...] = ()
    matrix: Matrix | None = None
    vectors: tuple[Vector | tuple[float, ...], ...] = ()
    cache: KVLayer | StateLayer | None = None
    scale: float = 1.0
    epsilon: float = 0.0
    limit: float = 0.0
    accumulate: bool = False
    activation: Activation = Activation.NONE
    experts: int = 0
    renormalise: bool = False
    taps: int = 0
    tiled: bool = False
    window: int = 0
    two_way: bool = False
    refines_ends: bool = False
    lookup: Lookup = Lookup.TOKEN
    first_row: int = 0
    pooling: Pool = Pool.LAST

    @property
    def operands(self) -> tuple[Rows, ...]:
        """Return all the activations that the operation reads or writes."""
        return (*self.inputs, self.out) if self.out else self.inputs
