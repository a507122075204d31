"""The versioned variables that a request's branches share."""

from typing import Literal

import msgspec
from msgspec import Struct

from laneway_abi.protocol.records import StorageWrite
from laneway_engine.controllers.fault import Fault

_ENTRY_BYTES = 64  # what a variable or a write counts for, beyond its name and value


class _Read(Struct):
    name: str


class _Write(Struct):
    name: str
    value: str
    op: Literal["Set", "Append"]
    when_version_is: int | None = None


class _Command(Struct, rename="pascal"):
    read_var: _Read | None = None
    write_var: _Write | None = None


class Storage:
    """The limit bounds what it holds, and also what one step writes, since the client is told."""

    def __init__(self, limit_bytes: int) -> None:
        self.command_limit_bytes = 2 * limit_bytes + 4096  # values are in hexadecimal
        self._limit_bytes = limit_bytes
        self._variables: dict[str, tuple[int, bytes]] = {}
        self._writes: list[StorageWrite] = []
        self._held_bytes = self._written_bytes = 0

    def run(self, text: bytes) -> bytes:
        try:
            match msgspec.json.decode(text, type=_Command):
                case _Command(_Read(name), None):
                    return msgspec.json.encode(self._read(name))
                case _Command(None, _Write() as write):
                    return msgspec.json.encode(self._write(write, bytes.fromhex(write.value)))
            raise ValueError("it needs one of ReadVar and WriteVar")
        except (ValueError, RecursionError) as error:
            raise Fault(f"it gave a malformed storage command ({error})") from None

    def take_writes(self) -> list[StorageWrite]:
        writes, self._writes, self._written_bytes = self._writes, [], 0
        return writes

    def _read(self, name: str) -> dict[str, object]:
        if name not in self._variables:
            return {"VariableMissing": {}}
        version, value = self._variables[name]
        return {"ReadVar": {"version": version, "value": value.hex()}}

    def _write(self, write: _Write, given: bytes) -> dict[str, object]:
        version, old = self._variables.get(write.name, (0, b""))
        if write.when_version_is is not None and not 0 < version == write.when_version_is:
            return self._read(write.name)
        value = old + given if write.op == "Append" else given
        entry_bytes = len(write.name.encode()) + _ENTRY_BYTES
        self._held_bytes += len(value) - len(old) + (0 if version else entry_bytes)
        self._written_bytes += len(given) + entry_bytes
        if max(self._held_bytes, self._written_bytes) > self._limit_bytes:
            raise Fault(
                f"it stored more than {self._limit_bytes:,} bytes, in all or in one step "
                "(--controller-storage)"
            )
        self._variables[write.name] = version + 1, value
        self._writes.append(StorageWrite(write.name, given, write.op == "Append"))
        return {"WriteVar": {"version": version + 1}}
