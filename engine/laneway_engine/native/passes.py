"""A forward pass over whole inputs can pause between two operations, and go on later.

Such a pass cannot be cut into shorter ones. If it were dropped whenever other work needed the
cores, a long input might never be finished.
"""

from collections.abc import Callable, Hashable

from laneway_engine.kernels.binding import CStep
from laneway_engine.native.bound_graph import BoundGraph, Floats

_MOST_PAUSED = 2  # so an urgent step, which may pause too, leaves another's activations alone


class Passes:
    """This runs steps on `BoundGraph`s, and keeps the activations of those that have paused."""

    def __init__(self, bind: Callable[[], BoundGraph]) -> None:
        self._bind = bind
        self.graphs = [bind()]
        self._paused: dict[BoundGraph, tuple[Hashable, int]] = {}  # each one's inputs and next op

    def run(self, step: CStep, inputs: Hashable | None) -> Floats | None:
        """Run a step, and return its output rows, or None if it was interrupted.

        `inputs` stands for all that decides the rows, or is None if the step cannot go on later.
        """
        graph = self._graph_for(inputs)
        paused_on, next_op = self._paused.pop(graph, (None, 0))
        step.next_op = next_op if paused_on == inputs else 0
        if graph.run(step):
            return graph.logits
        if inputs is not None:
            self._paused[graph] = inputs, step.next_op
        return None

    def _graph_for(self, inputs: Hashable | None) -> BoundGraph:
        """Return the graph that paused on `inputs`, or a free one, or the one that paused first."""
        for graph, (paused_on, _) in self._paused.items():
            if paused_on == inputs:
                return graph
        if len(self._paused) == len(self.graphs) < _MOST_PAUSED:
            self.graphs.append(self._bind())
        free = [graph for graph in self.graphs if graph not in self._paused]
        return [*free, *self._paused][0]
