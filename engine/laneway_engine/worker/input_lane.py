"""An input of an embedding model or a reranker has a lane whose whole reply is one pooled row."""

from laneway_abi.processes.plans import LaneStep
from laneway_abi.shared_memory.rings import RingWriter
from laneway_engine.contract import Logits, Span
from laneway_engine.worker.lane import Lane


class InputLane(Lane):
    """This lane computes its tokens as any lane computes a prompt, and then draws nothing."""

    def plan_span(self, count: int, spare_rows: int, draft_limit: int) -> tuple[Span, int]:
        """Return a span of up to `count` tokens, which wants a row if it ends the input."""
        tokens = self.tokens[self.computed : self.computed + count]
        ends = self.computed + len(tokens) == len(self.tokens)
        return Span(self.number, tokens, int(ends), self._settings.marks), 0

    def commit(self, span: Span, rows: Logits, out: RingWriter) -> LaneStep:
        """Record a step, write any pooled row to the ring `out`, and return a `LaneStep`."""
        self.computed += len(span.tokens)
        if not span.logit_rows:
            return LaneStep(self.number, self.computed)
        self.ended = True
        return LaneStep(self.number, self.computed, end="length", pooled=out.write_row(rows[0]))
