"""The daemon writes tokens to a worker's rings, and reads its output from them, by reference."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple

from laneway_abi.processes.plans import LaneEnd, LaneStep, Open, Plan, Spellings, step_slots
from laneway_abi.protocol.records import TokenLogprob
from laneway_abi.shared_memory.references import RingRef, RingShape, TokenRef
from laneway_abi.shared_memory.regions import Region
from laneway_abi.shared_memory.rings import RingReader, RingWriter, new_shape
from laneway_abi.shared_memory.signals import Signals
from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.scheduler import OPEN_LIMIT_TOKENS, PlanOutline

_IN_SLOT_TOKENS = 1024
_OUT_SLOT_WORDS = 48  # a token's scores, with the most alternatives, fit one slot
_STEPS_OF_SLOTS = 16


class LaneOutput(NamedTuple):
    """This holds what one step produced for one lane, as a job's listener receives it.

    `WorkerRings.read` copies out the tokens and log-probabilities, while `logits` are only
    references into the job's logits ring. `end` is None unless the reply is over.
    """

    tokens: list[int]
    logprobs: list[TokenLogprob]
    prompt_logprobs: list[TokenLogprob]
    logits: list[RingRef]
    end: LaneEnd | None
    failure: str
    pooled: bytes = b""  # an input's vector or score, as float32


def token_ring_shapes(
    lanes: int, context: int, pooled_width: int = 0
) -> tuple[RingShape, RingShape]:
    """Return the shapes of a worker's token-in ring and token-out ring.

    The token-in ring has a spare slot for each lane, since each may leave one part empty. For a
    model that pools, each slot of the token-out ring holds one row of `pooled_width` floats.
    """
    steps = 2 if pooled_width else _STEPS_OF_SLOTS  # a lane gives only one pooled row
    return (
        new_shape(max(context, OPEN_LIMIT_TOKENS) // _IN_SLOT_TOKENS + lanes + 1, _IN_SLOT_TOKENS),
        new_shape(steps * step_slots(lanes), pooled_width or _OUT_SLOT_WORDS),
    )


class WorkerRings:
    """This is the daemon's end of the shared memory of one `WorkerProcess`.

    It writes new lanes' tokens to the token-in ring, and reads each step's output from the
    token-out ring. `signals` holds `yield_requested` and `latency_wanted`.
    """

    def __init__(self, shapes: tuple[RingShape, RingShape], regions: list[Region]) -> None:
        self._token_in = RingWriter(shapes[0], regions[0])
        self._token_out = RingReader(shapes[1], regions[1])
        self.signals = Signals(regions[2])
        self._spellings_sent = False

    def plan(
        self,
        outline: PlanOutline,
        logits_rings: Mapping[Job, RingShape],
        spellings: Spellings | None = None,
    ) -> Plan:
        """Write new lanes' tokens to the token-in ring, and return the `Plan` for the worker.

        Call this only between ticks, when the worker has read all that the last plan brought.
        `spellings`, the vocabulary that grammars need, is sent once, with the first lane that has a
        grammar.
        """
        self._token_in.release()
        opens = [
            Open(
                lane.number,
                self._token_in.write_tokens(lane.job.tokens.tolist()),
                lane.job.settings,
                lane.job.score_from,
                logits_rings.get(lane.job),
            )
            for lane in outline.opened
        ]
        edits = [*outline.edits, *opens]
        due = not self._spellings_sent and any(each.settings.needs_spellings for each in opens)
        self._spellings_sent |= due
        return Plan(
            self.signals.yield_requested,
            edits,
            outline.runs,
            outline.one_step,
            spellings if due else None,
        )

    def read(self, step: LaneStep, job: Job) -> LaneOutput:
        """Copy the tokens and log-probabilities of one lane's step out of the token-out ring."""
        tokens = self._token_out.read_tokens(step.tokens)
        scored = (
            job.tokens[job.score_from :][: len(step.prompt_scores)].tolist()
            if step.prompt_scores
            else []
        )
        return LaneOutput(
            tokens,
            self._read_logprobs(step.scores, tokens),
            self._read_logprobs(step.prompt_scores, scored),
            step.logits,
            step.end,
            step.failure,
            self._token_out.read_slot(step.pooled) if step.pooled else b"",
        )

    def _read_logprobs(self, references: list[TokenRef], tokens: list[int]) -> list[TokenLogprob]:
        """Read each token's log-probability and its likeliest alternatives from the ring."""
        scores = []
        for reference, token in zip(references, tokens, strict=False):
            words = self._token_out.read_tokens([reference])
            top = len(words) // 2
            own, *others = array("f", array("I", words[: top + 1]).tobytes())
            scores.append(
                TokenLogprob(token, own, dict(zip(words[top + 1 :], others, strict=True)))
            )
        return scores
