"""The daemon listens on the sockets that systemd passes to it, or else opens its own."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from laneway_abi import defaults
from laneway_abi.errors import Unavailable
from laneway_abi.protocol.answers import Goodbye
from laneway_abi.protocol.frames import encode
from laneway_daemon.doors.address import claim
from laneway_daemon.settings import Settings, SettingsError

_HTTP_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n"


@dataclass(frozen=True)
class Listeners:
    """Listeners are the open sockets on which the daemon accepts Unix and HTTP connections."""

    unix: list[socket.socket]
    http: list[socket.socket]

    def __str__(self) -> str:
        urls = [url_of(*listener.getsockname()[:2]) for listener in self.http]
        return " and ".join([*(str(listener.getsockname()) for listener in self.unix), *urls])


def is_loopback(address: str) -> bool:
    """Return whether a string is a loopback IP address. A host name never is."""
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


@contextmanager
def open_listeners(settings: Settings, inherited: list[socket.socket]) -> Iterator[Listeners]:
    """Yield the daemon's listening sockets: those `inherited` from systemd, and any still needed.

    A Unix socket is opened if none was inherited, and so is an HTTP one if `--http` is set. Those
    opened here are closed on exit.
    """
    with ExitStack() as stack:
        unix = [listener for listener in inherited if listener.family == socket.AF_UNIX]
        http = [listener for listener in inherited if listener.family != socket.AF_UNIX]
        for listener in http:
            _check_exposure(listener.getsockname()[0], settings)
        if not unix:
            path = Path(settings.socket) if settings.socket else defaults.socket_to_serve()
            unix.append(stack.enter_context(claim(path, int(settings.socket_mode, 8))))
        if not http and settings.http:
            http.append(stack.enter_context(listen_http(settings)))
        yield Listeners(unix, http)


def turn_away(inherited: list[socket.socket]) -> None:
    """Refuse every connection that waits on systemd's sockets, after the daemon failed to start.

    Each gets a `Goodbye` or HTTP's 503. Otherwise systemd would see them waiting, and start this
    failing daemon again.
    """
    goodbye = encode(Goodbye(Unavailable.code, "the daemon could not start; see its log"))
    for listener in inherited:
        listener.setblocking(False)
        with suppress(OSError):
            for _ in range(socket.SOMAXCONN):
                with listener.accept()[0] as waiting, suppress(OSError):
                    waiting.send(
                        goodbye if listener.family == socket.AF_UNIX else _HTTP_UNAVAILABLE
                    )


def http_address(settings: Settings) -> tuple[str, int]:
    """Resolve `--http` to an IP address and a port.

    Raise Unavailable if it does not resolve, and SettingsError if it is malformed, or is beyond
    loopback with neither `--api-key-file` nor `--allow-keyless`.
    """
    host, _, port = (settings.http or "").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise SettingsError(
            f"--http cannot be {settings.http!r}; give HOST:PORT, such as 127.0.0.1:8080"
        )
    try:
        found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(settings, error) from None
    address = str(min(found, key=lambda entry: entry[0])[-1][0])  # IPv4, if it has both
    _check_exposure(address, settings)
    return address, int(port)


def listen_http(settings: Settings) -> socket.socket:
    """Return a socket listening at the address of `--http`, or raise Unavailable if that fails."""
    address = http_address(settings)
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise _cannot_listen(settings, error) from None


def url_of(host: str, port: int) -> str:
    """Return the HTTP URL of a host and port, with brackets around an IPv6 address."""
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _cannot_listen(settings: Settings, error: Exception) -> Unavailable:
    """Return the error for an `--http` address that cannot be resolved or bound."""
    return Unavailable(f"cannot listen on {settings.http}: {error}; choose another --http")


def _check_exposure(address: str, settings: Settings) -> None:
    """Raise SettingsError for HTTP beyond loopback with no API keys and no `--allow-keyless`."""
    if not (is_loopback(address) or settings.api_key_file or settings.allow_keyless):
        raise SettingsError(
            f"HTTP on {address} would let anyone on the network use this daemon; "
            "give --api-key-file, or --allow-keyless if that is what you want"
        )
