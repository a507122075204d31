"""Telemetry turns one worker's events into metrics, trace events and the timeline."""

import time

from laneway_abi.processes.plans import LaneStep, Stepped
from laneway_daemon.observe.metrics import Metrics
from laneway_daemon.observe.trace import Trace
from laneway_daemon.scheduler.lane_table import Lane


class Telemetry:
    """This records one worker's loads, steps and yields in the metrics, timeline and trace.

    Each `Supervisor` has one, and calls it as those things happen. `trace` is None without
    `--trace`.
    """

    def __init__(self, worker: int, metrics: Metrics, trace: Trace | None) -> None:
        self._worker, self._metrics, self._trace = worker, metrics, trace
        self._yield_asked_s: float | None = None

    def loaded(self, began_s: float) -> None:
        """Add a span to the trace for a worker's load of the model, from `began_s` until now."""
        self._yield_asked_s = None
        if self._trace:
            self._trace.name_lane(self._worker, 0, "worker")
            self._trace.span("load", self._worker, 0, began_s, time.monotonic())
            self._trace.flush()

    def opened(self, lane: Lane) -> None:
        """Tell the timeline that a job has been given a lane, and label that lane in the trace."""
        self._metrics.timeline.moved()
        if self._trace:
            self._trace.name_lane(self._worker, lane.number, f"{lane.job.priority} lane")

    def record_step(self, event: Stepped, step: LaneStep, lane: Lane) -> None:
        """Record one lane's part of a step in the timeline and the trace.

        Call this before `Scheduler.stepped`, since it reads the lane's length from before the step.
        """
        self._metrics.timeline.record_step(event, step, lane)
        if self._trace:
            self._trace.span(
                lane.work,
                self._worker,
                lane.number,
                event.began_s,
                event.ended_s,
                tokens=step.computed - lane.computed,
                depth=lane.computed,
            )

    def cancelled(self, lane: Lane | None) -> None:
        """Mark a cancellation in the trace: on the job's lane, or on the worker if it had none."""
        if self._trace:
            self._trace.instant(
                "cancel", self._worker, lane.number if lane else 0, time.monotonic()
            )

    def yield_asked(self) -> None:
        """Note when the worker was first asked to end its current tick."""
        self._yield_asked_s = self._yield_asked_s or time.monotonic()

    def tick_ended(self) -> None:
        """Record how long the worker took to yield, if it was asked to, and flush the trace."""
        asked_s, self._yield_asked_s, now_s = self._yield_asked_s, None, time.monotonic()
        if asked_s:
            self._metrics.yields.inc()
            self._metrics.yield_delay.observe(now_s - asked_s)
        if self._trace:
            if asked_s:
                self._trace.span("yield", self._worker, 0, asked_s, now_s)
            self._trace.flush()

    def ring_failed(self) -> None:
        """Count an invalid reference to a ring's slot in the `laneway_ring_errors` metric."""
        self._metrics.ring_errors.inc()
