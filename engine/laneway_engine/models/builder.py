"""An architecture lays out its forward pass by calling the methods of a builder."""

from collections.abc import Callable
from dataclasses import replace

from laneway_abi.pooling import Pooling
from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.kernels.binding import (
    BLOCK,
    HEAD_DIM_MULTIPLE,
    MAX_STATE_ROWS,
    MAX_TAPS,
    STATE_COLUMNS,
    Activation,
    Lookup,
    OpKind,
    Pool,
)
from laneway_engine.models.graph import Graph
from laneway_engine.models.operations import KVLayer, Matrix, Op, Rows, StateLayer, Vector

_L2_EPSILON = 1e-6
_POOLS = {"lasttoken": Pool.LAST, "cls": Pool.FIRST, "mean": Pool.MEAN, "max": Pool.MAX}


class GraphBuilder:
    """This collects a model's operations, computes nothing, and returns them as a `Graph`.

    Each method adds operations, and returns the activations that they write. With `add_to`, the
    result is added into those activations, and otherwise it gets a new buffer. A `scale` multiplies
    the result. A method raises Unsupported for a shape that no kernel runs.
    """

    def __init__(self, *, norm_epsilon: float, norm_offset: float = 0.0) -> None:
        """Start an empty graph, whose norms multiply by `norm_offset` plus their stored weight."""
        self._norm_epsilon, self._norm_offset = norm_epsilon, norm_offset
        self._ops: list[Op] = []
        self._kv_layers = self._state_floats = self._experts = 0

    def _add(self, op: Op) -> Rows:
        """Append an operation that has an output, and return that."""
        if op.matrix and op.matrix.columns % BLOCK:
            raise Unsupported(
                f"{op.matrix.name} has {op.matrix.columns} inputs, not a multiple of {BLOCK}"
            )
        self._ops.append(op)
        assert op.out
        return op.out

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        """Look up each token's row in an embedding table."""
        return self._add(Op(OpKind.EMBED, Rows.new(table.columns), matrix=table, scale=scale))

    def add_embedding(self, x: Rows, table: Matrix, lookup: Lookup, first_row: int = 0) -> None:
        """Add a table's row into `x`: that of each token's position, or of its text in a pair."""
        op = Op(OpKind.EMBED, Rows.new(x.width), matrix=table, lookup=lookup, first_row=first_row)
        self._add(Op(OpKind.SCALE, x, (self._add(op),), accumulate=True))

    def angles(self, frequencies: tuple[float, ...], scale: float = 1.0) -> Rows:
        """Compute each position's cosines and sines, for `rope`."""
        out = Rows.new(2 * len(frequencies))
        return self._add(Op(OpKind.ANGLES, out, vectors=(frequencies,), scale=scale))

    def rope(self, angles: Rows, *heads: Rows) -> None:
        """Turn two dimensions of each head for each frequency, in place, and leave any others."""
        self._ops += (Op(OpKind.ROPE, each, (angles,)) for each in heads)

    def norm(
        self,
        x: Rows,
        weight: str | Vector | None,
        *,
        scale: float = 1.0,
        add_to: Rows | None = None,
    ) -> Rows:
        """Take the RMS norm of each piece of `x`, times a module's weight, or a `Vector`."""
        if x.size % HEAD_DIM_MULTIPLE:
            raise Unsupported(f"a norm of {x.size} values is not a multiple of {HEAD_DIM_MULTIPLE}")
        if isinstance(weight, str):
            weight = Vector(f"{weight}.weight", (x.size,), self._norm_offset)
        return self._add(
            Op(
                OpKind.NORM,
                add_to.in_pieces(x.size) if add_to else _new_like(x),
                (x,),
                vectors=(weight,) if weight else (),
                scale=scale,
                epsilon=self._norm_epsilon,
                accumulate=bool(add_to),
            )
        )

    def layer_norm(self, x: Rows, module: str) -> Rows:
        """Give `x` a mean of 0 and a variance of 1, and apply a module's weight and bias."""
        vectors = tuple(Vector(f"{module}.{name}", (x.width,)) for name in ("weight", "bias"))
        op = Op(OpKind.LAYER_NORM, _new_like(x), (x,), vectors=vectors, epsilon=self._norm_epsilon)
        return self._add(op)

    def matmul(
        self,
        x: Rows,
        modules: dict[str, int],
        *,
        bias: bool = False,
        scale: float = 1.0,
        add_to: Rows | None = None,
    ) -> Rows:
        """Multiply `x` by the weights of `modules`, which maps each one's name to its output width.

        Their outputs lie side by side. Within `mix_experts`, each row has its expert's weights.
        """
        experts = self._experts if x.buffer.chosen else 0
        matrix = Matrix(tuple(modules.items()), x.width, bias, experts=experts)
        out = add_to or Rows.new(matrix.rows, x.buffer.chosen)
        return self._add(Op(OpKind.MATMUL, out, (x,), matrix, scale=scale, accumulate=bool(add_to)))

    def project(self, x: Rows, modules: dict[str, int], *, bias: bool = False) -> list[Rows]:
        """Multiply as `matmul` does, and return each module's own output."""
        return self.matmul(x, modules, bias=bias).split(*modules.values())

    def activate(
        self,
        activation: Activation,
        x: Rows,
        times: Rows | None = None,
        *,
        sharpness: float = 1.0,
        limit: float = 0.0,
    ) -> Rows:
        """Apply an activation to `x`, and multiply it by `times`, which has the same pieces.

        CLAMPED_SILU is x * sigmoid(`sharpness` * x) * (`times` + 1), where both are at most `limit`
        and `times` is at least minus that. GELU is its tanh approximation.
        """
        inputs = (x, times) if times else (x,)
        op = Op(OpKind.ACTIVATE, _new_like(x), inputs, activation=activation, limit=limit)
        return self._add(replace(op, scale=sharpness))

    def tanh(self, x: Rows) -> Rows:
        """Take the hyperbolic tangent of `x`."""
        return self.activate(Activation.SOFT_CAP, x, limit=1.0)

    def scale(self, x: Rows, factor: str) -> None:
        """Multiply `x` in place by the one value of the tensor that `factor` names."""
        self._add(Op(OpKind.SCALE, x, (x,), vectors=(Vector(factor, (1,)),)))

    def add_gated(self, x: Rows, gate: Rows, add_to: Rows) -> None:
        """Add `x`, times the sigmoid of the one value in `gate`, into `add_to`."""
        self._add(Op(OpKind.SCALE, add_to, (x, gate), accumulate=True))

    def store(self, keys: Rows, values: Rows, window: int | None = None) -> KVLayer:
        """Store heads of keys and values in a new layer of the KV cache, and return the layer."""
        layer = KVLayer(self._kv_layers, keys.pieces, keys.size, window)
        self._kv_layers += 1
        self._ops.append(Op(OpKind.STORE_KV, None, (keys, values), cache=layer))
        return layer

    def attention(
        self, queries: Rows, layer: KVLayer, *, scale: float | None = None, sinks: str | None = None
    ) -> Rows:
        """Attend causally to a layer's keys and values, with `scale` on the scores.

        `sinks` names a tensor with one more score for each head, which has no value.
        """
        vectors = (Vector(sinks, (queries.pieces,)),) if sinks else ()
        op = Op(OpKind.ATTENTION, _new_like(queries), (queries,), vectors=vectors, cache=layer)
        return self._add(replace(op, scale=scale or layer.dim**-0.5, window=layer.window or 0))

    def scores(self, x: Rows, module: str, count: int, *, bias: bool = False) -> Rows:
        """Multiply `x` by a router's or a pooled row's weights, in float32 in any model."""
        matrix = Matrix(((module, count),), x.width, bias, exact=True)
        return self._add(Op(OpKind.MATMUL, Rows.new(count), (x,), matrix))

    def mix_experts(
        self,
        x: Rows,
        scores: Rows,
        chosen: int,
        expert: Callable[[Rows], Rows],
        *,
        renormalise: bool = True,
        expert_scales: str | None = None,
        scale: float = 1.0,
        add_to: Rows | None = None,
    ) -> Rows:
        """Send each token's `x` to its `chosen` best experts, and add up their weighted outputs.

        `expert` lays out an expert's operations, which must end in a `matmul`. The weights are the
        softmax of the chosen `scores`, or of all of them unless `renormalise`. `expert_scales`
        names a tensor with one more factor for each expert.
        """
        if chosen > scores.width:
            raise LoadError(f"a token cannot use {chosen} of {scores.width} experts")
        self._experts = scores.width
        vectors = (Vector(expert_scales, (scores.width,)),) if expert_scales else ()
        choices = Rows.new(2 * chosen)
        self._add(Op(OpKind.CHOOSE, choices, (scores,), vectors=vectors, renormalise=renormalise))
        self._ops.append(Op(OpKind.SORT, None, (choices,), experts=scores.width))
        outputs = expert(self._add(Op(OpKind.GATHER, Rows.new(x.width, chosen), (x,))))
        out, inputs = add_to or Rows.new(outputs.width), (outputs, choices)
        return self._add(Op(OpKind.COMBINE, out, inputs, scale=scale, accumulate=bool(add_to)))

    def _new_state(self, floats: int) -> StateLayer:
        """Return a new layer's part of the recurrent state."""
        self._state_floats += floats
        return StateLayer(self._state_floats - floats, floats)

    def convolve(self, x: Rows, module: str, taps: int) -> Rows:
        """Convolve each column of `x` over its last `taps` positions, with a module's weights."""
        if not 1 < taps <= MAX_TAPS:
            raise Unsupported(f"a convolution of {taps} positions is not from 2 to {MAX_TAPS}")
        weights = Vector(f"{module}.weight", (x.width, 1, taps))
        op = Op(OpKind.CONVOLVE, Rows.new(x.width), (x,), vectors=(weights,), taps=taps)
        return self._add(replace(op, cache=self._new_state((taps - 1) * x.width)))

    def delta_rule(
        self, queries: Rows, keys: Rows, values: Rows, gates: Rows, module: str, *, tiled: bool
    ) -> Rows:
        """Apply the gated delta rule to heads, after giving queries and keys a length of 1.

        `gates` has each value head's raw write strength, and then its raw decay, which `module`'s
        `A_log` and `dt_bias` shape. Consecutive value heads share a key head, unless `tiled`.
        """
        size = keys.size
        if values.pieces % keys.pieces:
            raise LoadError(f"{values.pieces} value heads cannot share {keys.pieces} key heads")
        if size % HEAD_DIM_MULTIPLE or size > MAX_STATE_ROWS or values.size % STATE_COLUMNS:
            raise Unsupported(f"a recurrent head of {size} by {values.size} is not supported")
        for heads, scale in ((queries, 1 / size), (keys, size**-0.5)):
            self._add(Op(OpKind.NORM, heads, (heads,), scale=scale, epsilon=_L2_EPSILON / size))
        rates = tuple(Vector(f"{module}.{name}", (values.pieces,)) for name in ("A_log", "dt_bias"))
        self._add(Op(OpKind.DELTA_GATES, gates, vectors=rates))
        op = Op(OpKind.DELTA_RULE, _new_like(values), (queries, keys, values, gates), tiled=tiled)
        return self._add(replace(op, cache=self._new_state(size * values.width)))

    def logits(
        self, x: Rows, head: Matrix, context: int, *, scale: float = 1.0, cap: float | None = None
    ) -> Graph:
        """Multiply by `head` for the logits, cap them softly, and return the finished graph.

        Once the last cache is written, only tokens whose logits are wanted matter, so the other
        tokens' activations are discarded there.
        """
        if not self._kv_layers:
            raise Unsupported("a model without any attention layer is not supported")
        out = self._add(Op(OpKind.MATMUL, Rows.new(head.rows), (x,), head, scale=scale))
        if cap:
            self._add(Op(OpKind.ACTIVATE, out, (out,), activation=Activation.SOFT_CAP, limit=cap))
        self._select(self._last_of(OpKind.STORE_KV, OpKind.CONVOLVE, OpKind.DELTA_RULE), Pool.LAST)
        return Graph(self._ops, context)

    def pool(
        self,
        x: Rows,
        pooling: Pooling,
        context: int,
        *,
        two_way: bool,
        classify: Callable[[Rows], Rows] | None = None,
    ) -> Graph:
        """Pool each input's rows of `x` into one, apply any dense layers, and return the graph.

        With `two_way`, every query sees later positions too, and a window reaches half its size
        each way. `classify` lays out a reranker's operations on the pooled row.
        """
        pool = _POOLS[pooling.mode]
        if whole_inputs := two_way or pool != Pool.LAST:
            # A layer's keys and values are then needed only by its own attention.
            for at, op in enumerate(self._ops):
                if isinstance(op.cache, KVLayer):
                    shared = replace(op.cache, index=0, window=None)
                    self._ops[at] = replace(op, cache=shared, two_way=two_way)
                elif two_way and op.matrix and not op.matrix.experts:
                    # The markers around a text have large outliers, and are most of a short input.
                    self._ops[at] = replace(op, refines_ends=True)
        if pool in (Pool.MEAN, Pool.MAX):
            self._add(Op(OpKind.SELECT, x, pooling=pool))
        else:
            self._select(self._last_of(OpKind.ATTENTION if whole_inputs else OpKind.STORE_KV), pool)
        for index, dense in enumerate(pooling.dense):
            x = self.scores(x, f"dense.{index}", dense.outputs, bias=dense.bias)
            x = self.tanh(x) if dense.tanh else x
        if classify:
            classify(x)
        return Graph(self._ops, min(context, pooling.max_length or context), pooling, whole_inputs)

    def _last_of(self, *kinds: OpKind) -> int:
        """Return the index of the last operation that has one of these kinds."""
        return max(index for index, op in enumerate(self._ops) if op.kind in kinds)

    def _select(self, last: int, pool: Pool) -> None:
        """After the operation at index `last`, keep only the wanted rows of what is still used."""
        before, after = self._ops[: last + 1], self._ops[last + 1 :]
        used = {rows.buffer for op in after for rows in op.operands}
        live = dict.fromkeys(op.out.buffer for op in before if op.out and op.out.buffer in used)
        selects = [Op(OpKind.SELECT, Rows(b, 0, b.width), pooling=pool) for b in live]
        self._ops = [*before, *selects, *after]


def _new_like(x: Rows) -> Rows:
    """Return a new buffer's columns, in pieces as `x` has them."""
    return Rows.new(x.width, x.buffer.chosen).in_pieces(x.size)
