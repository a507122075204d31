"""A stream turns a worker's output for one job into chunks for the client."""

import asyncio
from collections.abc import Sequence

from laneway_abi.errors import Error, InvalidRequest
from laneway_abi.protocol.answers import Chunk, Finished, LogitsRing
from laneway_abi.protocol.records import FinishReason
from laneway_abi.shared_memory.references import RingShape
from laneway_daemon.backend import Sink
from laneway_daemon.scheduler.job import Job
from laneway_daemon.serving.timer import RequestTimer
from laneway_daemon.text.reply import ReplyText
from laneway_daemon.workers.pool import WorkerPool
from laneway_daemon.workers.rings import LaneOutput


class Stream:
    """A stream runs one job on a `WorkerPool`, and sends its reply to the client as `Chunk`s.

    `RequestHandle` makes it. As the job's listener it decodes the tokens to text, ends at a stop
    string, and batches `buffer_tokens` tokens to a chunk. `whole` collects the entire reply.
    """

    def __init__(
        self,
        request_id: int,
        job: Job,
        prompt_characters: int,
        text: ReplyText,
        buffer_tokens: int,
        workers: WorkerPool,
        sink: Sink,
    ) -> None:
        self.job = job
        self.whole = Chunk(request_id, "", [])
        self._text, self._workers, self._sink = text, workers, sink
        self._prompt_characters, self._buffer_tokens = prompt_characters, buffer_tokens
        self._unsent = Chunk(request_id, "", [])
        self._ended: asyncio.Future[FinishReason] = asyncio.get_running_loop().create_future()
        self._timer = RequestTimer(workers)

    def replay(self, reply: Sequence[int]) -> None:
        """Take in the tokens that a resuming client already has, without sending them again."""
        self.job.append(reply)
        self.job.released_rows = len(reply)
        for token in reply:
            if not self._text.stopped:
                self._append_token(token)
        self._take_unsent()

    async def run(self) -> Finished:
        """Give the job to the workers, wait until the reply ends, and return `Finished`.

        That answer carries the last chunk, the finish reason and the usage. If the job fails, its
        error is raised.
        """
        job = self.job
        if self._text.stopped:
            self.end("stop_string")
        elif job.generated >= job.settings.max_tokens and job.score_from is None:
            self.end("length")
        else:
            self._workers.add(job, self)
            self._timer.start(job)
        try:
            reason = await self._ended
        finally:
            self._workers.remove(job)
        self._text.finish(self._unsent)
        last = self._take_unsent()
        return Finished(
            last.id,
            last,
            "stop_string" if self._text.stopped else reason,
            self._timer.usage(
                job, job.settings.prompt_tokens, self._prompt_characters, len(self.whole.tokens)
            ),
            self._timer.resources,
            self._text.stopped or None,
        )

    def end(self, reason: FinishReason) -> None:
        """End the reply, and remove its job at once so that the next plan can reuse the lane."""
        if not self._ended.done():
            self._timer.stop(self.job)
            self._workers.remove(self.job, cancelled=reason == "cancelled")
            self._ended.set_result(reason)

    def pause(self, paused: bool) -> None:
        """Stop generating while the client is not reading, or go on again."""
        self.job.paused = paused
        self._workers.wake(self.job)

    def release_rows(self, count: int) -> None:
        """Record that the client has finished with the logits of the first `count` tokens."""
        job = self.job
        was_blocked = job.blocked
        job.released_rows = max(job.released_rows, min(count, job.generated))
        if was_blocked:
            self._workers.wake(job)

    def on_output(self, output: LaneOutput) -> None:
        """Add one step's output to the reply, send a chunk if one is due, and end if it is over."""
        self._unsent.prompt_logprobs += output.prompt_logprobs
        if output.tokens or output.end:
            self._timer.record_token(self.job)
        for index, token in enumerate(output.tokens):
            if index:  # so chunks are the same, however many tokens a step gave
                self._flush_if_due()
            self._append_token(token)
            self._unsent.logprobs += output.logprobs[index : index + 1]
            self._unsent.logits += output.logits[index : index + 1]
            if self._text.stopped:  # and any tokens that ran past it are discarded
                self.end("stop_string")
                return
        if output.end != "length":
            self._flush_if_due()
        if output.end == "failed":
            self._workers.fail(
                self.job, InvalidRequest(f"the grammar could not go on: {output.failure}")
            )
        elif output.end:
            self.end(output.end)

    def on_logits_ring(self, shape: RingShape, read_fd: int) -> None:
        """Send the client the new ring from which it must read logits."""
        self._flush()  # its references are to the old ring
        self._sink(LogitsRing(self.whole.id, shape), [read_fd])

    def on_failure(self, error: Error) -> None:
        """Send the tokens that are still buffered, and make `run` raise the error."""
        if not self._ended.done():
            self._flush()
            self._ended.set_exception(error)

    def _append_token(self, token: int) -> None:
        """Add a token, and any text that it completes, to the unsent chunk."""
        self._unsent.tokens.append(token)
        self._text.feed(token, self._unsent)

    def _flush_if_due(self) -> None:
        """Send the unsent chunk if it has `buffer_tokens` tokens or over half the logits ring."""
        ring_half_full = 2 * len(self._unsent.logits) > self.job.logits_slots
        if ring_half_full or len(self._unsent.tokens) >= self._buffer_tokens:
            self._flush()

    def _flush(self) -> None:
        """Send the unsent chunk, if it has any tokens."""
        if self._unsent.tokens:
            self._sink(self._take_unsent())

    def _take_unsent(self) -> Chunk:
        """Add the unsent chunk to the whole reply, start a new one, and return the old."""
        chunk, self._unsent = self._unsent, Chunk(self.whole.id, "", [])
        self.whole.extend(chunk)
        return chunk
