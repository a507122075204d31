"""The checks of Host, Origin and API key decide who may use the HTTP door."""

import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from laneway_abi.errors import InvalidRequest, error_for
from laneway_abi.protocol.options import PRIORITIES, Priority
from laneway_daemon.backend import Caller
from laneway_daemon.doors.http.paths import route_of
from laneway_daemon.doors.keys import Key, find_key
from laneway_daemon.doors.listeners import is_loopback
from laneway_daemon.settings import Settings

# Desktop programs send these origins, and no web page can.
_DESKTOP_SCHEMES = ("app://", "tauri://", "vscode-file://", "vscode-webview://", "capacitor://")


@dataclass(frozen=True)
class HttpCaller:
    """This says who sent an HTTP request, and which priority it or its key asks for, if any.

    `AccessPolicy.identify` makes it, and each route that needs an API key receives it as `sender`.
    """

    caller: Caller
    priority: Priority | None = None


Route = Callable[[web.Request, HttpCaller], Awaitable[web.StreamResponse]]


class AccessPolicy:
    """The access policy checks an HTTP request's Host, Origin and API key for `HttpDoor`.

    It follows the API keys, `--allow-host`, `--allow-origin`, `--allow-keyless` and
    `--allow-manage`. A reload changes the list of keys in place.
    """

    def __init__(self, settings: Settings, keys: list[Key]) -> None:
        self._keys, self._allow_keyless = keys, settings.allow_keyless
        self._allow_manage = settings.allow_manage
        self._hosts = set(
            map(_host_name, ["localhost", socket.gethostname(), *settings.allow_host])
        )
        self._origins = {origin.lower().rstrip("/") for origin in settings.allow_origin}

    def check_browser(self, request: web.Request) -> None:
        """Raise the error `forbidden` for a request that another web site's page has made.

        That is a foreign Origin not in `--allow-origin`, or, on loopback, a Host that is neither
        this machine nor in `--allow-host`, as in DNS rebinding.
        """
        host = _host_name(request.headers.get("Host", "localhost"))
        known = is_loopback(host) or host == "0.0.0.0" or {host, "*"} & self._hosts
        if _came_by_loopback(request) and not known:
            raise error_for(
                "forbidden", f"the Host {host[:100]!r} is not this machine; see --allow-host"
            )
        origin = request.headers.get("Origin")
        own = origin is None or origin.lower().partition("://")[2] == request.host.lower()
        if not (own or self.allowed_origin(request)):
            raise error_for(
                "forbidden", f"the Origin {str(origin)[:100]!r} is not allowed; see --allow-origin"
            )

    def allowed_origin(self, request: web.BaseRequest) -> str | None:
        """Return the request's Origin header if it is allowed, and otherwise None."""
        origin = request.headers.get("Origin", "")
        is_allowed = origin.startswith(_DESKTOP_SCHEMES) or {origin.lower(), "*"} & self._origins
        return origin if origin and is_allowed else None

    def identify(self, request: web.Request) -> HttpCaller:
        """Check a request's API key, and return who sent it and the priority that it gets.

        The header `x-laneway-priority`, or else the path, asks for a priority, which the key may
        cap. Raise the error `invalid_api_key` for a missing or wrong key. If the daemon has no
        keys, raise `forbidden` beyond loopback unless `--allow-keyless` is set.
        """
        caller = Caller("http", request.remote, may_manage=self._allow_manage)
        usual: Priority | None = None
        if self._keys:
            scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
            key = find_key(self._keys, bearer.strip() if scheme.lower() == "bearer" else "")
            if not (key := key or find_key(self._keys, request.headers.get("x-api-key", ""))):
                raise error_for(
                    "invalid_api_key",
                    "send a valid key, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
                )
            caller = Caller(key.owner, key.owner, may_manage=self._allow_manage and key.admin)
            usual = key.priority
        elif not (self._allow_keyless or _came_by_loopback(request)):  # on a listener of Ray's
            raise error_for("forbidden", "beyond loopback, set api_key_file or allow_keyless")
        asked = request.headers.get("x-laneway-priority", route_of(request).priority or usual)
        if asked is None:
            return HttpCaller(caller)
        if (asked := asked.lower()) not in PRIORITIES:
            raise InvalidRequest(
                f"the header x-laneway-priority must be one of {', '.join(PRIORITIES)}"
            )
        return HttpCaller(caller, PRIORITIES[max(map(PRIORITIES.index, (asked, usual or asked)))])


def _came_by_loopback(request: web.Request) -> bool:
    """Return whether a request arrived at one of this machine's loopback addresses."""
    return is_loopback(request.get_extra_info("sockname", [""])[0])


def _host_name(host: str) -> str:
    """Return the name in a Host header, in lower case and without a port number or brackets."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().rstrip(".")
