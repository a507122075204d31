"""The pacer chooses the tokens of each step, so that the step takes about as long as it should.

A step is taken to last a floor, the time to stream the weights once, plus a time for each unit of
work. A unit is one token at depth 0; attention makes deeper tokens cost more. Both times are
measured.
"""

from collections.abc import Sequence

from laneway_abi.processes.plans import EXTRA_ROWS
from laneway_engine.contract import Span
from laneway_engine.hooks.draft_model import LEAST_ROOM
from laneway_engine.worker.lane import Lane

SHORT_STEP_FLOORS = 2.0  # the work that a short step adds to its floor, in floors
_WATCHED_STEP_FLOORS = 0.4  # and what lower priorities may add while a person reads the tokens
LONG_STEP_S = 1.0  # with longer steps, a big model would be slow to cancel and look hung
_URGENT_PREFILL_FACTOR = 4  # nobody is watching tokens appear yet, and longer steps are faster
_KV_READ_TOKENS = 2  # fetching a lane's keys and values costs about this many tokens' attention
_DRAFTING_STEP_TOKENS = 12  # the most tokens in a step with drafts; more would slow it
_TILE_TOKENS = 12  # a step of any multiple of this fills its tiles in every kernel family
_FULL_TILES_FROM = 4 * _TILE_TOKENS  # a shorter step would lose too much by rounding down
_MEASURABLE_UNITS = 4
_SMOOTHING = 0.25


class Pacer:
    """The pacer chooses the lanes and tokens of a worker's next step, to fit a time budget.

    `Worker` calls `compose` before each step and `record` after it, so the estimates of cost follow
    measured times.
    """

    def __init__(self, attention_parity: float, prefill_chunk: int, floor_s: float) -> None:
        self._parity = attention_parity
        self._chunk = prefill_chunk
        self._floor_s = floor_s
        self._unit_s = floor_s / 4
        self._units = 0.0  # of the step last composed
        self._was_cut = False  # by its budget
        self._last_turn: dict[int, int] = {}
        self._turn = 0

    def compose(self, lanes: Sequence[Lane], *, short: bool) -> list[tuple[Lane, Span]]:
        """Choose the lanes of the next step, and return each with the `Span` that it computes.

        `lanes` is in order of priority, and each must have tokens to compute. A long step has every
        decoding lane, and then prefill. A `short` step serves the urgent lanes first, and the
        others rotate through any time that is left, unless an urgent lane is in prefill.
        """
        decoding = [lane for lane in lanes if lane.decoding]
        prefilling = [lane for lane in lanes if not lane.decoding]
        if not short:
            seconds = max(LONG_STEP_S, _URGENT_PREFILL_FACTOR * SHORT_STEP_FLOORS * self._floor_s)
            return self._fill_step(decoding, prefilling, seconds)

        seconds = SHORT_STEP_FLOORS * self._floor_s
        urgent_decoding = [lane for lane in decoding if lane.urgent]
        if urgent_prefilling := [lane for lane in prefilling if lane.urgent]:
            return self._fill_step(
                urgent_decoding,
                urgent_prefilling,
                seconds * (1 if urgent_decoding else _URGENT_PREFILL_FACTOR),
            )
        others = [lane for lane in decoding if not lane.urgent] + prefilling[:1]
        others.sort(key=lambda lane: self._last_turn.get(lane.number, 0))
        if urgent_decoding:
            seconds = _WATCHED_STEP_FLOORS * self._floor_s
        return self._fill_step(urgent_decoding, others + prefilling[1:], seconds)

    def record(self, seconds: float) -> None:
        """Update the estimates of a step's cost with the time that the last composed one took.

        The change is capped, so that one stalled step does not distort them.
        """
        self._floor_s = min(self._floor_s, seconds)  # the machine may have been busy at the start
        if self._units >= _MEASURABLE_UNITS or self._was_cut:
            unit_s = max(seconds - self._floor_s, seconds / 6) / self._units
            self._unit_s += _SMOOTHING * (min(unit_s, 3 * self._unit_s) - self._unit_s)

    def forget(self, lane: int) -> None:
        """Discard the record of when a closed lane was last included in a step."""
        self._last_turn.pop(lane, None)

    def _fill_step(
        self, required: list[Lane], optional: list[Lane], seconds: float
    ) -> list[tuple[Lane, Span]]:
        """Return a span for every `required` lane, and the `optional` ones that fit `seconds`.

        The first optional lane gets a token even if no time is left, so that it does not starve.
        An indivisible lane that does not fit is passed over, unless it is the step's first. An
        optional lane gets too little room for a draft model, whose time the budget does not cover.
        """
        budget = seconds / self._unit_s
        step: list[tuple[Lane, Span]] = []
        self._units, spare_rows, chunk = 0.0, EXTRA_ROWS, self._chunk
        lanes, self._was_cut = required + optional, False
        # Drafts use the time that a step spends waiting for the memory, and a busy step has none.
        drafts = (
            max(0, _DRAFTING_STEP_TOKENS // len(lanes) - 1)
            if all(lane.decoding for lane in lanes)
            else 0
        )
        for index, lane in enumerate(lanes):
            count = 1 if lane.decoding else min(lane.tokens_owed, chunk)
            if index >= len(required):
                least = 1 if index == len(required) else 0
                affordable = self._affordable_tokens(lane.computed, budget - self._units)
                if affordable >= _FULL_TILES_FROM:
                    affordable -= (affordable + sum(len(s.tokens) for _, s in step)) % _TILE_TOKENS
                self._was_cut |= affordable < count
                count = min(count, max(least, affordable))
            if lane.indivisible and count < lane.tokens_owed:
                if step:
                    continue
                count = lane.tokens_owed
            if count <= 0:
                break
            limit = drafts if index < len(required) else min(drafts, LEAST_ROOM - 1)
            span, spent = lane.plan_span(count, spare_rows, limit)
            step.append((lane, span))
            spare_rows -= spent
            chunk -= 0 if lane.decoding else count
            self._units += self._cost_units(lane.computed, len(span.tokens))
            self._last_turn[lane.number] = self._turn = self._turn + 1
        return step

    def _cost_units(self, depth: int, tokens: int) -> float:
        """Estimate the work of computing `tokens` tokens after `depth` earlier ones.

        One unit is the work of one token without its attention.
        """
        return tokens + (tokens + _KV_READ_TOKENS) * (depth + tokens / 2) / self._parity

    def _affordable_tokens(self, depth: int, units: float) -> int:
        """Return how many tokens after `depth` fit in `units` of work: `_cost_units` inverted."""
        linear = self._parity + depth + _KV_READ_TOKENS / 2
        spare = max(0.0, units * self._parity - _KV_READ_TOKENS * depth)
        return int((linear**2 + 2 * spare) ** 0.5 - linear)
