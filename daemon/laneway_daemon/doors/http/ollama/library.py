"""Ollama's /api/pull, /api/copy and /api/delete manage the library. They never name a path."""

import hashlib
from collections.abc import Iterator

from aiohttp import web
from msgspec import Struct

from laneway_abi.errors import Error, Forbidden, InvalidRequest, Unavailable
from laneway_abi.protocol.answers import Answer, Done, Freed, Progress
from laneway_abi.protocol.requests import CopyModel, PullModel, RemoveModel
from laneway_abi.sources import HUB_PREFIX, hub_name, parse_hub_name
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.answer_queue import AnswerQueue
from laneway_daemon.doors.http.bodies import read_object
from laneway_daemon.doors.http.events import stream_events
from laneway_daemon.doors.http.ollama.errors import ollama_error
from laneway_daemon.doors.http.relay import Relay, json_response
from laneway_daemon.doors.http.translation.fields import (
    Json,
    convert_fields,
    rename_error_fields,
)
from laneway_daemon.doors.http.translation.writers import JSON_LINES, Writer

_SUCCESS = {"status": "success"}


class _Named(Struct):
    """This is the body of /api/pull or /api/delete. `name` is the older word for `model`."""

    model: str | None = None
    name: str | None = None
    stream: bool | None = None


class _Copy(Struct):
    """This is the body of /api/copy."""

    source: str
    destination: str


class _PullWriter(Writer):
    """This formats a pull's progress as JSON lines. Clients draw one bar for each `digest`."""

    framing = JSON_LINES

    def opening(self) -> list[Json]:
        """Return the line with which Ollama begins."""
        return [{"status": "pulling manifest"}]

    def events(self, answer: Answer) -> Iterator[Json]:
        """Yield a line of progress, or the last. A remark may name a path, and is left out."""
        if not isinstance(answer, Progress):
            yield _SUCCESS
        elif answer.total:
            digest = hashlib.sha256(answer.status.encode()).hexdigest()
            counts = {"total": answer.total, "completed": answer.done}
            yield {"status": answer.status, "digest": f"sha256:{digest}", **counts}

    def failure(self, error: Error) -> Json:
        """Return the line that reports an error."""
        return ollama_error(error)

    def whole(self, answers: list[Answer]) -> Json:
        """Return the body for a pull that is not streamed."""
        return _SUCCESS


async def pull(relay: Relay, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
    """Answer POST /api/pull. Some programs pull whatever they use, so a served name succeeds."""
    body = convert_fields(await read_object(request), _Named)
    asked = body.model or body.name or ""
    served = relay.backend.models.get(asked)
    if served and not (sender.caller.may_manage and hub_name(served.spec.source)):
        if problem := (await relay.details(served.name)).problem:
            raise Unavailable(f"{served.name} cannot be served: {problem}")
        return web.Response(body=JSON_LINES.frame(_SUCCESS), content_type="application/json")
    _check_may_manage(sender)
    fields = _hub_pull(served.spec.source) | {"name": served.name} if served else _hub_pull(asked)
    call, writer = convert_fields(fields | {"id": 0}, PullModel), _PullWriter()
    with AnswerQueue(relay.backend, sender.caller, [call]) as queue:
        if body.stream is not False:
            return await stream_events(request, queue, writer, 0)
        while queue.pending:
            await queue.take()
    return json_response(writer.whole([]))


async def copy(relay: Relay, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
    """Answer POST /api/copy by giving a model a second name."""
    _check_may_manage(sender)
    body = convert_fields(await read_object(request), _Copy)
    with rename_error_fields({"model": "source", "target": "destination", "name": "destination"}):
        fields = {"id": 0, "model": body.source, "target": body.destination}
        await relay.call(sender, convert_fields(fields, CopyModel), Done)
    return web.Response()


async def delete(relay: Relay, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
    """Answer DELETE /api/delete by removing a model from the library."""
    _check_may_manage(sender)
    body = convert_fields(await read_object(request), _Named)
    await relay.call(sender, RemoveModel(0, body.model or body.name or ""), Freed)
    return web.Response()


def _hub_pull(asked: str) -> Json:
    """Return the fields of a pull that can only be of the hub, or raise InvalidRequest."""
    on_hub = parse_hub_name(asked)
    if not (on_hub and "/" in on_hub.repository and hub_name(source := f"{HUB_PREFIX}{on_hub}")):
        raise InvalidRequest.of_field(
            "model",
            "give a name on the Hugging Face hub, as OWNER/NAME or hf.co/OWNER/NAME:QUANT; Laneway "
            "does not download from Ollama's registry",
        )
    return {"source": source, "name": f"{HUB_PREFIX * asked.startswith(HUB_PREFIX)}{on_hub}"}


def _check_may_manage(sender: HttpCaller) -> None:
    """Raise Forbidden unless the caller may manage models."""
    if not sender.caller.may_manage:
        raise Forbidden(
            "to manage models over HTTP takes --allow-manage, and a key marked admin if there are "
            "keys; or use `laneway pull` and `laneway rm` on the daemon's machine"
        )
