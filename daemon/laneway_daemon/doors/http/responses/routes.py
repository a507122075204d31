"""OpenAI's Responses API creates, retrieves and deletes responses."""

from aiohttp import web

from laneway_abi.errors import ContextExceeded, Error, error_for
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.events import events_response
from laneway_daemon.doors.http.paths import route_of
from laneway_daemon.doors.http.relay import Relay, json_response
from laneway_daemon.doors.http.responses.history import whole_input
from laneway_daemon.doors.http.responses.requests import FIELD_NAMES, translate_response
from laneway_daemon.doors.http.responses.writer import ResponseWriter
from laneway_daemon.doors.http.translation.fields import Json, rename_error_fields
from laneway_daemon.store.responses import ResponseStore, StoredResponse


class ResponsesRoutes:
    """These handlers serve /v1/responses and /v1/responses/ID."""

    def __init__(self, relay: Relay) -> None:
        self._relay, settings = relay, relay.settings
        self._store = ResponseStore(
            settings.state_path,
            longest_s=settings.response_hours * 3600,
            most_bytes=settings.response_mb * 10**6,
        )

    async def create(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /v1/responses with a reply, and store it unless the request says not to.

        Codex is told of a full context in an event, since it compacts its history only then.
        """
        fields, owner = await self._relay.read(request), sender.caller.owner
        items = await whole_input(fields, self._store, owner)

        def keep(response: Json) -> None:
            self._store.put(owner, StoredResponse(response, items))

        with rename_error_fields(FIELD_NAMES):
            priority = self._relay.priority(sender, fields["model"])
            asked = translate_response(fields | {"input": items}, priority)
            writer = ResponseWriter(asked, keep if asked.store and self._store.is_on else None)
            try:
                return await self._relay.respond(
                    request, sender, [asked.chat], lambda _: writer, stream=asked.stream
                )
            except ContextExceeded as error:
                if not (asked.stream and _is_from_codex(request)):
                    raise
                return events_response(writer, [*writer.opening(), writer.failure(error)])

    async def retrieve(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /v1/responses/ID with a stored response."""
        if not (stored := await self._store.get(sender.caller.owner, route_of(request).name)):
            raise _not_found(request)
        return json_response(stored.response)

    async def delete(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer DELETE /v1/responses/ID by deleting a stored response."""
        if not await self._store.delete(sender.caller.owner, name := route_of(request).name):
            raise _not_found(request)
        return json_response({"id": name, "object": "response", "deleted": True})

    async def close(self) -> None:
        """Close the store."""
        await self._store.close()


def _is_from_codex(request: web.Request) -> bool:
    """Return whether a request's headers name one of Codex's programs."""
    names = (request.headers.get(header, "") for header in ("originator", "User-Agent"))
    return any("codex" in name.lower() for name in names)


def _not_found(request: web.Request) -> Error:
    """Return the error for a response that the caller does not have."""
    return error_for("not_found", f"no response {route_of(request).name[:80]!r} is stored")
