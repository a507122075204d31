"""A route's way to the Backend and back is the same in every dialect."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
from aiohttp import web

from laneway_abi.protocol.answers import Answer, Details, Models
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.records import ModelDetails, ModelKind, ModelSummary
from laneway_abi.protocol.requests import Call, ListModels, ShowModel, StreamRequest
from laneway_daemon.backend import Backend, Caller
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.answer_queue import AnswerQueue
from laneway_daemon.doors.http.bodies import read_object
from laneway_daemon.doors.http.events import stream_events
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.notes import current_notes
from laneway_daemon.doors.http.translation.writers import Writer
from laneway_daemon.settings import Settings

A = TypeVar("A", bound=Answer)
_THE_DOOR = HttpCaller(Caller("http", "door"))  # for what is the same for every caller


class Relay:
    """The relay does what HTTP routes share: read a body, submit to the Backend, and respond.

    `HttpDoor` makes one, and gives it to the routes of every dialect.
    """

    def __init__(self, settings: Settings, backend: Backend) -> None:
        self.settings, self.backend = settings, backend

    async def summaries(self) -> list[ModelSummary]:
        """Return the summary of every served model."""
        return (await self.call(_THE_DOOR, ListModels(0), Models)).models

    async def details(self, asked: object) -> ModelDetails:
        """Return the details of the model that a request with this `model` value would reach."""
        name = self.backend.models.find(asked, loosely=True).name
        return (await self.call(_THE_DOOR, ShowModel(0, name), Details)).model

    async def read(self, request: web.Request, kind: ModelKind = "chat") -> Json:
        """Read a request's JSON body, with `model` resolved as `resolve` does."""
        return await self.resolve(await read_object(request), kind)

    async def resolve(self, fields: Json, kind: ModelKind = "chat") -> Json:
        """Return a body with the name of a served model as its `model`.

        A name that is missing or unknown reaches the default model, or the only one of this `kind`.
        """
        models, kinds = self.backend.models, self.backend.kinds
        model = await models.choose(fields.get("model"), kind, kinds, loosely=True)
        return fields | {"model": model.name}

    def priority(self, sender: HttpCaller, model: str) -> Priority:
        """Return a request's priority: its own or its key's, or else that of its model."""
        served = self.backend.models.get(model)
        return sender.priority or (served.own.priority if served else None) or "normal"

    async def call(self, sender: HttpCaller, call: Call, kind: type[A]) -> A:
        """Submit a request that is not streamed, such as `Tokenize`, and return its one answer.

        The answer must be of the type `kind`. A failure is raised as its error.
        """
        with AnswerQueue(self.backend, sender.caller, [call]) as queue:
            (answer,) = await queue.take()
        assert isinstance(answer, kind)
        return answer

    async def respond(
        self,
        request: web.Request,
        sender: HttpCaller,
        requests: Sequence[StreamRequest],
        writer_for: Callable[[AnswerQueue], Writer],
        *,
        stream: bool,
    ) -> web.StreamResponse:
        """Submit requests that generate text, and return their replies as one HTTP response.

        It is streamed if `stream` is set, and `writer_for` makes the Writer that formats it. No
        header is sent until all are admitted, so that a refusal is raised and gets its own HTTP
        status.
        """
        with AnswerQueue(self.backend, sender.caller, requests) as queue:
            await queue.wait_until_admitted()
            current_notes.get().dropped_messages = queue.tickets[0].dropped_messages
            writer = writer_for(queue)
            if stream:
                return await stream_events(request, queue, writer, self.settings.sse_keepalive)
            answers: list[Answer] = []
            while queue.pending:
                answers += (taken := await queue.take())
                writer.watch(taken)
        return json_response(writer.whole(answers))


def json_response(body: object) -> web.Response:
    """Return a response with a body of JSON, which may have parts that are already encoded."""
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")
