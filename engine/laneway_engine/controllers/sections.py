"""A module's sections are rewritten so that a fork can reach all of its state."""

from laneway_engine.controllers.fault import ControllerFault

START_EXPORT = "laneway:start"
STATE_PREFIX = "laneway:state:"

_PREAMBLE = b"\0asm\1\0\0\0"
_TABLES, _GLOBALS, _EXPORTS, _START = 4, 6, 7, 8
_FUNCTION_KIND, _EXPORT_KINDS = 0, {_TABLES: 1, _GLOBALS: 3}
_MOST_GLOBALS = 4096


def check_preamble(wasm: bytes) -> None:
    """Raise ControllerFault unless the bytes begin as a binary WebAssembly core module does."""
    if not wasm.startswith(_PREAMBLE):
        raise ControllerFault("it is not a binary WebAssembly core module")


def expose_state(wasm: bytes) -> bytes:
    """Return a WebAssembly module with all globals and tables exported, for `Guest.fork`.

    Its start function becomes the export `START_EXPORT`, and no longer runs by itself. The module
    must be valid, have exports, and import only functions. Raise ControllerFault for more than
    `_MOST_GLOBALS` globals.
    """
    sections, at = [], len(_PREAMBLE)
    while at < len(wasm):
        size, start = _read_number(wasm, at + 1)
        sections.append((wasm[at], wasm[start : start + size]))
        at = start + size

    added = []
    for section, body in sections:
        if section == _START:
            added.append(_encode_export(START_EXPORT, _FUNCTION_KIND, _read_number(body, 0)[0]))
        elif kind := _EXPORT_KINDS.get(section):
            if (count := _read_number(body, 0)[0]) > _MOST_GLOBALS:
                raise ControllerFault(
                    f"it has {count:,} globals, and the limit is {_MOST_GLOBALS:,}"
                )
            added += [_encode_export(f"{STATE_PREFIX}{kind}:{i}", kind, i) for i in range(count)]

    parts = [_PREAMBLE]
    for section, body in sections:
        if section == _EXPORTS:
            count, start = _read_number(body, 0)
            body = b"".join([_encode_number(count + len(added)), body[start:], *added])
        if section != _START:
            parts += [bytes([section]), _encode_number(len(body)), body]
    return b"".join(parts)


def _encode_export(name: str, kind: int, index: int) -> bytes:
    """Return the bytes of one entry in a WebAssembly module's export section."""
    return _encode_number(len(name)) + name.encode() + bytes([kind]) + _encode_number(index)


def _read_number(data: bytes, at: int) -> tuple[int, int]:
    """Read an unsigned LEB128 number at an offset, and return it and the offset after it."""
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _encode_number(value: int) -> bytes:
    """Return a number as unsigned LEB128."""
    return (
        bytes([value])
        if value < 0x80
        else bytes([value & 0x7F | 0x80]) + _encode_number(value >> 7)
    )
