"""A worker runs each plan as a tick: it edits lanes and sequences, and then takes steps."""

import time
from collections.abc import Callable, Iterable, Iterator

from laneway_abi.processes.plans import (
    AllowDraw,
    AttachMasks,
    Close,
    Cut,
    Drop,
    Fork,
    Open,
    Plan,
    ReleaseMemory,
    Reserve,
    SequenceEdit,
    Stepped,
    TickEnded,
    step_slots,
)
from laneway_abi.shared_memory.regions import Region
from laneway_abi.shared_memory.rings import RingReader, RingWriter
from laneway_abi.shared_memory.signals import Signals
from laneway_engine.contract import Engine, Span
from laneway_engine.hooks.factory import HookFactory
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.worker.input_lane import InputLane
from laneway_engine.worker.lane import Lane
from laneway_engine.worker.pacer import Pacer

TICK_LIMIT_S = 1.0  # the daemon's priorities change with time alone, as waiting work ages
_HOOK_POLL_S = 0.002
_MASK_MAKING_S = 0.001  # about what the daemon and another process take to give a simple mask
_QUICK_STEP_S = 0.025  # a delay that nobody sees


class Worker:
    """This holds a worker process's lanes, and carries out the daemon's plans on its engine.

    `worker.serve` makes one, calls `tick` for each plan, and sends the daemon the events it yields.
    """

    def __init__(
        self,
        engine: Engine,
        family: KernelFamily,
        pacer: Pacer,
        signals: Signals,
        token_in: RingReader,
        token_out: RingWriter,
        next_region: Callable[[bool], Region],
        hooks: HookFactory,
        deliver: Callable[[], None] = lambda: None,
        listen: Callable[[], Iterable[AttachMasks | AllowDraw]] = tuple,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Set up a worker that has no lanes yet.

        `next_region(writable)` maps the next shared memory that the daemon has sent. `deliver` is
        called when the events yielded so far should reach the daemon, and `listen` returns the
        messages about masks that the daemon has sent since the plan.
        """
        self._engine, self._family, self._pacer, self._signals = engine, family, pacer, signals
        self._token_in, self._token_out = token_in, token_out
        self._next_region, self._hooks = next_region, hooks
        self._deliver, self._listen, self._clock = deliver, listen, clock
        self._quick = False  # the last step only decoded, and took little time
        self._lanes: dict[int, Lane] = {}
        self._paused: list[
            tuple[Lane, Span]
        ] = []  # the step of whole inputs that has waited longest

    def tick(self, plan: Plan) -> Iterator[Stepped | TickEnded]:
        """Carry out one plan, yielding a `Stepped` for each step and then a `TickEnded`.

        The tick ends when the daemon asks it to yield, a lane has nothing left to compute, a step
        is interrupted, the token-out ring could not hold another step, or TICK_LIMIT_S has passed.
        A plan may also ask for only one step. An input that has been pooled only leaves the tick.
        """
        self._token_out.release()
        if plan.spellings:
            self._hooks.load_spellings(plan.spellings)
        for edit in plan.edits:
            self._apply_edit(edit)
        lanes = [self._lanes[run.lane] for run in plan.runs]
        for lane, run in zip(lanes, plan.runs, strict=True):
            lane.until, lane.urgent = run.until, run.urgent
            if lane.logits_ring:
                lane.logits_ring.release(keep=run.held_rows)
        if lanes:
            self._engine.focus(self._lanes)
        if late_draws := [
            step for lane in lanes if (step := lane.finish_waiting_draw(self._token_out))
        ]:
            yield Stepped(late_draws, self._clock(), self._clock())
            if not all(lane.tokens_owed for lane in lanes):
                lanes = []

        deadline = self._clock() + TICK_LIMIT_S
        while lanes:
            if not (ready := [lane for lane in lanes if lane.hook.ready()]):
                self._deliver()
                lanes[0].hook.ready(_HOOK_POLL_S)
            elif stepped := self._run_step(ready, plan.yield_requested):
                yield stepped
            else:
                break
            lanes = [lane for lane in lanes if not (lane.ended and isinstance(lane, InputLane))]
            if (
                (plan.one_step and ready)
                or self._signals.yield_requested != plan.yield_requested
                or not all(lane.tokens_owed for lane in lanes)
                or self._token_out.free_slots < step_slots(len(lanes))
                or self._clock() > deadline
            ):
                break
        yield TickEnded(self._engine.pages_used)
        if not self._lanes:
            self._engine.audit()

    def pass_to_hook(self, order: AttachMasks | AllowDraw) -> None:
        """Give an `AttachMasks` or `AllowDraw` message to the hook of the lane that it names."""
        self._lanes[order.lane].hook.receive(order, self._next_region)

    def _apply_edit(self, edit: SequenceEdit | Open | Close) -> None:
        """Apply one of a plan's edits to the engine's sequences, or open or close a lane."""
        match edit:
            case Fork(source, target, length):
                self._engine.fork(source, target, length)
            case Cut(sequence, length):
                self._engine.cut(sequence, length)
            case Drop(sequence):
                self._engine.drop(sequence)
            case Reserve(sequence, length):
                self._engine.reserve(sequence, length)
            case ReleaseMemory():
                self._engine.release_memory()
            case Open(number, references, settings, score_from, logits):
                tokens = self._token_in.read_tokens(references)
                lane = self._lanes[number] = (InputLane if settings.marks else Lane)(
                    number,
                    tokens,
                    self._engine.length(number),
                    settings,
                    self._family,
                    score_from=score_from,
                    logits_ring=RingWriter(logits, self._next_region(True)) if logits else None,
                    hook=self._hooks.create(settings, tokens),
                )
                lane.indivisible = self._engine.info.whole_inputs
            case Close(number):
                del self._lanes[number]
                self._pacer.forget(number)

    def _run_step(self, lanes: list[Lane], yields: int) -> Stepped | None:
        """Run a forward pass for the lanes that the pacer picks, and draw their tokens.

        Return a `Stepped`. If the daemon's `latency_wanted` signal is set, the step is short and
        always finishes. Otherwise setting it may interrupt the step, and None is returned. A step
        of whole inputs cannot be short, so it pauses once `yield_requested` is no longer `yields`.

        Between quick decode steps, earlier events are sent only after the forward pass, so that
        their readers do not take a core from the kernels. They go at once if a lane awaits a
        controller's mask.
        """
        if awaits_mask := any(lane.hook.awaiting_mask for lane in lanes):
            self._deliver()
        short, pauses = self._signals.latency_wanted, self._engine.info.whole_inputs
        interrupt = None if short else self._signals.latency_address
        if pauses:
            short, interrupt = any(lane.urgent for lane in lanes), self._signals.yield_address
        if not self._quick:  # before a draft model takes its time
            self._deliver()
        resumed = self._step_to_resume(lanes)
        parts = resumed or self._pacer.compose(lanes, short=short)
        decoding = all(lane.decoding for lane, _ in parts)
        if not (self._quick and decoding):
            self._deliver()
        began = self._clock()
        logits = self._engine.step(
            [span for _, span in parts], interrupt, _MASK_MAKING_S * awaits_mask, yields * pauses
        )
        self._deliver()
        if logits is None and pauses:
            self._paused = self._paused or parts
            return Stepped([], began, self._clock())
        if logits is None:
            return None
        for order in self._listen() if awaits_mask else ():
            self.pass_to_hook(order)
        reports, row = [], 0
        for lane, span in parts:
            end = lane.computed + len(span.tokens)
            reports.append(lane.commit(span, logits[row : row + span.logit_rows], self._token_out))
            row += span.logit_rows
            if lane.computed < end:
                self._engine.cut(lane.number, lane.computed)
        ended = self._clock()
        if not resumed:
            self._pacer.record(ended - began)
        self._quick = decoding and ended - began < _QUICK_STEP_S
        return Stepped(reports, began, ended)

    def _step_to_resume(self, lanes: list[Lane]) -> list[tuple[Lane, Span]]:
        """Return the paused step if it should go on now, or else an empty list.

        It goes on if all its lanes may still run, unless an urgent lane waits and it has none.
        """
        paused = [lane for lane, _ in self._paused]
        if any(lane.ended or lane.number not in self._lanes for lane in paused):
            self._paused = []
        outranked = any(lane.urgent for lane in lanes) > any(lane.urgent for lane in paused)
        return [] if outranked or not set(paused) <= set(lanes) else self._paused


def measure_step_s(engine: Engine, tokens: int = 1) -> float:
    """Return the seconds of a step with logits for so many tokens, as the best of four tries.

    The first try also brings the weights into memory.
    """
    times = []
    for _ in range(4):
        began = time.monotonic()
        engine.step([Span(0, [0] * tokens, tokens)])
        times.append(time.monotonic() - began)
        engine.drop(0)
    return min(times)
