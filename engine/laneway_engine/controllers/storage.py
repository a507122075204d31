"""A request's branches share versioned variables, which they use through JSON commands."""

from typing import Literal

import msgspec
from msgspec import Struct

from laneway_abi.protocol.records import StorageWrite
from laneway_engine.controllers.fault import ControllerFault

_ENTRY_BYTES = 64  # what a variable or a write counts for, beyond its name and value


class _Read(Struct):
    """This is the body of a controller's ReadVar command, which names a variable in `Storage`."""

    name: str


class _Write(Struct):
    """This is the body of a controller's WriteVar command, which sets or appends to a variable.

    `value` is hexadecimal. With `when_version_is`, the variable must be at that version.
    """

    name: str
    value: str
    op: Literal["Set", "Append"]
    when_version_is: int | None = None


class _Command(Struct, rename="pascal"):
    """This is the JSON that a controller gives `aici_host_storage_cmd`: a ReadVar or a WriteVar."""

    read_var: _Read | None = None
    write_var: _Write | None = None


class Storage:
    """This holds the named, versioned variables that all forks of one request's controller share.

    `Host.storage_cmd` passes it their commands. `limit_bytes` bounds what it holds, and also what
    one step writes, since the client is sent every write.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.command_limit_bytes = 2 * limit_bytes + 4096  # values are in hexadecimal
        self._limit_bytes = limit_bytes
        self._variables: dict[str, tuple[int, bytes]] = {}
        self._writes: list[StorageWrite] = []
        self._held_bytes = self._written_bytes = 0

    def run(self, text: bytes) -> bytes:
        """Carry out a controller's JSON ReadVar or WriteVar command, and return the JSON answer.

        Raise ControllerFault if the command is malformed, or exceeds --controller-storage.
        """
        try:
            match msgspec.json.decode(text, type=_Command):
                case _Command(_Read(name), None):
                    return msgspec.json.encode(self._read(name))
                case _Command(None, _Write() as write):
                    return msgspec.json.encode(self._write(write, bytes.fromhex(write.value)))
            raise ValueError("it needs one of ReadVar and WriteVar")
        except (ValueError, RecursionError) as error:
            raise ControllerFault(f"it gave a malformed storage command ({error})") from None

    def take_writes(self) -> list[StorageWrite]:
        """Return the variable writes since the last call, and reset the count of a step's bytes."""
        writes, self._writes, self._written_bytes = self._writes, [], 0
        return writes

    def _read(self, name: str) -> dict[str, object]:
        """Return a ReadVar answer with a variable's version and hex value, or VariableMissing."""
        if name not in self._variables:
            return {"VariableMissing": {}}
        version, value = self._variables[name]
        return {"ReadVar": {"version": version, "value": value.hex()}}

    def _write(self, write: _Write, given: bytes) -> dict[str, object]:
        """Set or append to a variable, and return a WriteVar answer with its new version.

        If `when_version_is` does not match, change nothing and answer as for a read. Raise
        ControllerFault past the storage limit.
        """
        version, old = self._variables.get(write.name, (0, b""))
        if write.when_version_is is not None and not 0 < version == write.when_version_is:
            return self._read(write.name)
        value = old + given if write.op == "Append" else given
        entry_bytes = len(write.name.encode()) + _ENTRY_BYTES
        self._held_bytes += len(value) - len(old) + (0 if version else entry_bytes)
        self._written_bytes += len(given) + entry_bytes
        if max(self._held_bytes, self._written_bytes) > self._limit_bytes:
            raise ControllerFault(
                f"it stored more than {self._limit_bytes:,} bytes, in all or in one step "
                "(--controller-storage)"
            )
        self._variables[write.name] = version + 1, value
        self._writes.append(StorageWrite(write.name, given, write.op == "Append"))
        return {"WriteVar": {"version": version + 1}}
