"""A frame is four big-endian bytes of length, and then one msgpack map. No I/O is done here."""

from collections.abc import Callable, Iterator
from typing import Any, get_args

import msgpack
import msgspec

REQUEST_LIMIT_BYTES = 4 * 2**20  # from a client
TRUSTED_LIMIT_BYTES = 2**30  # from a daemon, or between its processes
_PREFIX_BYTES = 4

Fields = dict[str, Any]


class FrameError(Exception):
    """A peer sent a message that is too large or not a msgpack map, so its connection must end."""


def encode(message: msgspec.Struct) -> bytes:
    """Return a message as it goes on a socket: four big-endian bytes of length, then msgpack."""
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_PREFIX_BYTES, "big") + body


def typed_reader(union: Any) -> Callable[[Fields], Any]:
    """Return a function that turns a decoded msgpack map into the struct that its `type` names.

    `union` lists the possible structs, and the peer must be trusted. The struct is looked up by its
    tag, since msgspec would analyse the union again for each message.
    """
    kinds = {kind.__struct_config__.tag: kind for kind in get_args(union)}
    return lambda fields: msgspec.convert(fields, kinds[fields["type"]], builtin_types=(bytes,))


def body_bytes(frame: bytes) -> int:
    """Return an encoded message's size without its length prefix, as the size limits count it."""
    return len(frame) - _PREFIX_BYTES


class FrameDecoder:
    """This decoder splits the bytes from a socket into length-prefixed msgpack messages.

    `feed` it bytes as they come, and iterate over it to take each complete message as a dict.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        """Buffer bytes from the socket, to be decoded when the decoder is next iterated over."""
        self._buffer += data

    def __iter__(self) -> Iterator[Fields]:
        """Remove and yield each complete message as a dict, or raise `FrameError` for a bad one.

        An oversized message is refused from its length prefix alone.
        """
        while len(self._buffer) >= _PREFIX_BYTES:
            size = int.from_bytes(self._buffer[:_PREFIX_BYTES], "big")
            if size > self._limit_bytes:
                raise FrameError(
                    f"a frame of {size:,} bytes is over the limit of {self._limit_bytes:,}"
                )
            end = _PREFIX_BYTES + size
            if len(self._buffer) < end:
                return
            body = self._buffer[_PREFIX_BYTES:end]
            del self._buffer[:end]
            try:
                fields = msgpack.unpackb(
                    body, strict_map_key=False, max_array_len=min(size, self._limit_bytes // 4)
                )
            except (ValueError, TypeError, msgpack.UnpackException) as error:
                raise FrameError(
                    "a frame is not valid msgpack, or has too long an array "
                    f"({type(error).__name__})"
                ) from None
            if not isinstance(fields, dict):
                raise FrameError(f"a frame holds a {type(fields).__name__}, not a map")
            yield fields
