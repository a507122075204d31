"""A path finds its route as people type a base address, and may open with a priority."""

from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from laneway_abi.protocol.options import PRIORITIES, Priority


class FoundRoute(NamedTuple):
    """This is where a request goes. The handler of a path that has no route raises a 404."""

    handler: Handler
    path: str  # as the route spells it
    name: str = ""  # the part of the path that varies, such as a model's name
    priority: Priority | None = None


ROUTE = web.RequestKey("route", FoundRoute)


async def find_route(request: web.Request) -> FoundRoute:
    """Return a request's route, allowing for doubled slashes and a `/v1` too few or too many."""
    if not isinstance((match := request.match_info).http_exception, web.HTTPNotFound):
        return FoundRoute(match.handler, request.path, match.get("name", ""))
    parts = list(filter(None, request.path.split("/")))
    priority = next((each for each in PRIORITIES if parts[:1] == [each]), None)
    parts = parts[bool(priority) :]
    without_base = parts[1:] if parts[1:] and parts[0] in ("v1", "api") else parts
    for path in ("/" + "/".join(each) for each in (parts, ["v1", *parts], without_base)):
        moved = request.clone(rel_url=request.rel_url.with_path(path))
        other = await request.app.router.resolve(moved)
        if not isinstance(other.http_exception, web.HTTPNotFound):
            return FoundRoute(other.handler, path, other.get("name", ""), priority)
    return FoundRoute(match.handler, "/" + "/".join(parts))


def route_of(request: web.Request) -> FoundRoute:
    """Return the route that was found for a request."""
    return request[ROUTE]
