"""A route's way to the Backend and back, which is the same in every dialect."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
from aiohttp import web

from laneway_abi.protocol.answers import Answer
from laneway_abi.protocol.requests import Call, StreamRequest
from laneway_daemon.backend import Backend
from laneway_daemon.doors.http.access import Visitor
from laneway_daemon.doors.http.bodies import read_object
from laneway_daemon.doors.http.events import stream_events
from laneway_daemon.doors.http.replies import Replies
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.writers import Writer
from laneway_daemon.models import find_model
from laneway_daemon.settings import Settings

A = TypeVar("A", bound=Answer)


class Relay:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        self.settings, self.backend = settings, backend

    @property
    def served_names(self) -> list[str]:
        """The names of all the models that are served."""
        return [model.name for model in self.backend.models]

    def served_name(self, asked: object) -> str:
        """Return the name of the model that an HTTP client means by `asked`."""
        return find_model(self.backend.models, asked, loosely=True).name

    async def read(self, request: web.Request) -> Json:
        """The body, with `model` as it is served."""
        fields = await read_object(request)
        return fields | {"model": self.served_name(fields.get("model"))}

    async def call(self, visitor: Visitor, call: Call, kind: type[A]) -> A:
        with Replies(self.backend, visitor.caller, [call]) as replies:
            (answer,) = await replies.take()
        assert isinstance(answer, kind)
        return answer

    async def respond(
        self,
        request: web.Request,
        visitor: Visitor,
        requests: Sequence[StreamRequest],
        writer_for: Callable[[Replies], Writer],
        *,
        stream: bool,
    ) -> web.StreamResponse:
        with Replies(self.backend, visitor.caller, requests) as replies:
            await replies.admitted()
            writer = writer_for(replies)
            if stream:
                return await stream_events(request, replies, writer, self.settings.sse_keepalive)
            answers: list[Answer] = []
            while replies.pending:
                answers += await replies.take()
        return web.Response(
            body=msgspec.json.encode(writer.whole(answers)), content_type="application/json"
        )
