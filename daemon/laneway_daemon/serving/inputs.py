"""Each input to embed or to rerank is a job of its own, whose whole reply is one pooled row."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from laneway_abi.errors import Error, InvalidRequest
from laneway_abi.pooling import Pooling
from laneway_abi.processes.plans import LaneSettings
from laneway_abi.protocol.answers import Hits, Vectors
from laneway_abi.protocol.records import Hit
from laneway_abi.protocol.requests import (
    MAX_INPUTS,
    MAX_VECTOR_VALUES,
    Embed,
    InputsRequest,
    Prompt,
    Rerank,
)
from laneway_abi.shared_memory.references import RingShape
from laneway_daemon.scheduler.job import Job
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.serving.request import RequestHandle
from laneway_daemon.text.messages import EncodedInputs, EncodeInputs
from laneway_daemon.text.service import HUGE_BYTES
from laneway_daemon.workers.rings import LaneOutput

_TASK_CHARACTERS = HUGE_BYTES // 4  # so a task of ordinary inputs is never a huge one
_TOKENS_AHEAD = 2048  # for each worker: enough to fill its steps, and few enough to plan quickly
# Every model has these two prompts, which are the first of its own with one of these names.
_USUAL_PROMPTS = {"query": ["query"], "document": ["document", "passage", "corpus"]}

Row = NDArray[np.float32]


async def answer_embed(request: Embed, handle: RequestHandle) -> Vectors:
    """Return the vector of each input, cut to `dimensions` and then normalised if that is asked."""
    model = await handle.use_model()
    assert model.pooling
    width = request.dimensions or model.pooled_width
    if width > model.pooled_width:
        raise InvalidRequest.of_field(
            "dimensions", f"it is {width}, and this model's vectors have {model.pooled_width}"
        )
    if len(request.inputs) > (most := max(MAX_INPUTS, MAX_VECTOR_VALUES // width)):
        raise InvalidRequest.of_field(
            "inputs",
            f"it has {len(request.inputs):,} items, and the limit for vectors of {width} is "
            f"{most:,}; send them in several requests",
        )
    normalize = model.pooling.normalize if request.normalize is None else request.normalize
    vectors = np.empty((len(request.inputs), width), "<f4")

    def store(index: int, row: Row) -> None:
        kept = row[:width].astype(np.float64)
        vectors[index] = kept / (np.sqrt((kept * kept).sum()) or 1) if normalize else kept

    task = replace(_task(request, model, "inputs"), prefix=_prompt(model.pooling, request.prompt))
    tokens = await _pool_inputs(request, handle, task, request.inputs, store)
    return Vectors(request.id, vectors.tobytes(), width, tokens)


async def answer_rerank(request: Rerank, handle: RequestHandle) -> Hits:
    """Return the documents' scores, the best first. Equal ones keep the documents' order."""
    model, hits = await handle.use_model(), []

    def store(index: int, row: Row) -> None:
        hits.append(Hit(request.first_index + index, float(row[0])))

    task = replace(_task(request, model, "documents"), query=request.query)
    task = replace(task, max_document_tokens=request.max_document_tokens)
    tokens = await _pool_inputs(request, handle, task, request.documents, store)
    hits.sort(key=lambda hit: (-hit.score, hit.index))
    return Hits(request.id, hits[: request.top_n], tokens)


def _prompt(pooling: Pooling, name: str | None) -> str:
    """Return the text of the model's prompt of this name, or raise InvalidRequest."""
    if name is None:
        return ""
    if name not in {*pooling.prompts, *_USUAL_PROMPTS}:
        names = ", ".join(map(repr, sorted({*pooling.prompts, *_USUAL_PROMPTS})))
        raise InvalidRequest.of_field("prompt", f"{name!r} is none of the model's own: {names}")
    texts = (pooling.prompts.get(each) for each in _USUAL_PROMPTS.get(name, [name]))
    return next(filter(None, texts), "")


def _task(request: InputsRequest, model: LoadedModel, field: str) -> EncodeInputs:
    """Return the text process's task for a request, as yet without any inputs."""
    assert model.pooling
    limits = model.context, model.vocabulary_size
    pooling = replace(model.pooling, prompts={})
    return EncodeInputs([], field, request.first_index, *limits, request.truncate, pooling)


def _divide(task: EncodeInputs, inputs: Sequence[Prompt]) -> Iterator[EncodeInputs]:
    """Yield tasks for a few inputs each, between which the text process can do other work."""
    start = size = 0
    for end, given in enumerate(inputs, 1):
        size += len(task.prefix) + len(task.query or "") + len(given) + 1
        if end == len(inputs) or size + len(inputs[end]) > _TASK_CHARACTERS:
            yield replace(task, inputs=inputs[start:end], first_index=task.first_index + start)
            start, size = end, 0


async def _pool_inputs(
    request: InputsRequest,
    handle: RequestHandle,
    task: EncodeInputs,
    inputs: Sequence[Prompt],
    store: Callable[[int, Row], None],
) -> int:
    """Give each input's index and pooled row to `store`, and return the count of their tokens.

    All are tokenized first, so that a bad one is refused before any is computed.
    """
    model, encoded = handle.model, EncodedInputs([], [])
    for part in _divide(task, inputs):
        more = await model.text.perform(part, request.priority, EncodedInputs)
        encoded.tokens += more.tokens
        encoded.marks += more.marks
    tokens = [np.frombuffer(each, np.uint32) for each in encoded.tokens]

    def job_for(index: int) -> Job:
        settings = LaneSettings(len(tokens[index]), max_tokens=1, marks=encoded.marks[index])
        client, domain = handle.caller.client, handle.cache_domain
        job = Job(settings, request.priority, client, domain, time.monotonic())
        job.indivisible = model.engine_info.whole_inputs
        job.append(tokens[index])
        return job

    await _InputQueue(model, len(tokens), job_for, store).run()
    return sum(map(len, tokens))


class _InputQueue:
    """This feeds a request's inputs to the workers a few at a time, and stores their rows."""

    def __init__(
        self,
        model: LoadedModel,
        count: int,
        job_for: Callable[[int], Job],
        store: Callable[[int, Row], None],
    ) -> None:
        self._workers, self._job_for, self._store = model.workers, job_for, store
        self._lanes = model.engine_info.lanes
        self._unsent = iter(range(count))
        self._jobs: dict[int, Job] = {}
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Wait until every row is stored, or raise the error of the first job that fails."""
        self._workers.check_can_serve()
        try:
            self._add_jobs()
            await self._done
        finally:
            for job in self._jobs.values():
                self._workers.remove(job, cancelled=True)

    def finish(self, index: int, row: Row) -> None:
        """Store an input's row, and let the next input have its place."""
        self._workers.remove(self._jobs.pop(index))
        self._store(index, row)
        if not self._done.done():
            self._add_jobs()

    def fail(self, error: Error) -> None:
        """Make `run` raise an error."""
        if not self._done.done():
            self._done.set_exception(error)

    def _has_room(self) -> bool:
        """Return whether the workers have too few of the inputs to keep their steps full."""
        workers, count = len(self._workers.supervisors), len(self._jobs)
        tokens = sum(job.length for job in self._jobs.values())
        return count < workers or (
            count < self._lanes * workers and tokens < _TOKENS_AHEAD * workers
        )

    def _add_jobs(self) -> None:
        """Give the workers the next inputs that there is room for, or end if none is left."""
        while self._has_room() and (index := next(self._unsent, None)) is not None:
            self._jobs[index] = job = self._job_for(index)
            self._workers.add(job, _InputListener(self, index), new_request=index == 0)
        if not self._jobs:
            self._done.set_result(None)


@dataclass(frozen=True, slots=True)
class _InputListener:
    """This is the `JobListener` of one input."""

    queue: _InputQueue
    index: int

    def on_output(self, output: LaneOutput) -> None:
        """Pass on the pooled row, if this step gave it."""
        if output.pooled:
            self.queue.finish(self.index, np.frombuffer(output.pooled, np.float32))

    def on_logits_ring(self, shape: RingShape, read_fd: int) -> None:
        """Do nothing, since an input has no logits."""

    def on_failure(self, error: Error) -> None:
        """Fail the whole request."""
        self.queue.fail(error)
