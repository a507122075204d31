"""Each request is timed, for its usage and for the metrics."""

import time

from laneway_abi.protocol.records import Resources, Usage, WorkerUse
from laneway_daemon.scheduler.job import Job
from laneway_daemon.workers.pool import WorkerPool


class RequestTimer:
    """This times one request's queueing, prefill and decoding, and samples its worker's use.

    It feeds the latency histograms, and gives the `Usage` and `Resources` of the last answer.
    """

    def __init__(self, workers: WorkerPool) -> None:
        self._workers = workers
        self._before = self._after = WorkerUse()
        self._first_token_s: float | None = None
        self._last_token_s = self._ended_s = 0.0

    @property
    def resources(self) -> Resources:
        """Return the worker's CPU time and memory, as they were at the start and at the stop."""
        return Resources(self._before, self._after)

    def start(self, job: Job) -> None:
        """Note the worker's CPU time and memory. Call this once the pool has the job."""
        self._before = self._workers.worker_use(job)

    def record_token(self, job: Job) -> None:
        """Record the latency of a step that gave the job tokens, in the Prometheus histograms.

        The first call records the time to the first token and the time in the queue. Later calls
        record the gap since the call before.
        """
        metrics, now_s = self._workers.metrics, time.monotonic()
        if self._first_token_s is None:
            self._first_token_s = now_s
            metrics.first_token[job.priority].observe(now_s - job.arrived_s)
            metrics.queue[job.priority].observe((job.lane_given_s or now_s) - job.arrived_s)
        else:
            metrics.token_gap[job.priority].observe(now_s - self._last_token_s)
        self._last_token_s = now_s

    def stop(self, job: Job) -> None:
        """Note the time, and the worker's CPU time and memory. The pool must still have the job."""
        self._ended_s, self._after = time.monotonic(), self._workers.worker_use(job)

    def usage(self, job: Job, prompt_tokens: int, prompt_characters: int, generated: int) -> Usage:
        """Return the request's token counts, and its times in the queue, prefill and decode."""
        ended_s = max(self._ended_s, self._last_token_s, job.lane_given_s or job.arrived_s)
        lane_given_s, first_token_s = job.lane_given_s or ended_s, self._first_token_s or ended_s
        return Usage(
            prompt_tokens=prompt_tokens,
            prompt_characters=prompt_characters,
            cached_tokens=job.cached_tokens,
            disk_cached_tokens=min(job.disk_cached_tokens, job.cached_tokens),
            generated_tokens=generated,
            queue_ms=(lane_given_s - job.arrived_s) * 1000,
            prefill_ms=(first_token_s - lane_given_s) * 1000,
            decode_ms=(ended_s - first_token_s) * 1000,
        )
