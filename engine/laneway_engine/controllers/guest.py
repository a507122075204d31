"""One instance of a controller: its memory, the host's state for it, and its copy at a fork."""

import ctypes
from collections.abc import Callable
from typing import Any

import wasmtime

from laneway_abi.processes.controllers import Limits
from laneway_engine.controllers import runtime
from laneway_engine.controllers.fault import Fault
from laneway_engine.controllers.sections import STATE_PREFIX

UNNUMBERED = 424242  # a guest's sequence id until its first step
PAGE_BYTES = 2**16
_MOST_TABLES = 2


class Guest:
    def __init__(self, linker: wasmtime.Linker, module: wasmtime.Module, limits: Limits) -> None:
        self.number = UNNUMBERED
        self.siblings: list[int] = []  # until its first step after a fork
        self.blobs: dict[int, bytes] = {}
        self.log = bytearray()
        self.masks: list[bytes] = []
        self.result: bytes | None = None
        self._made_from = linker, module, limits
        self.store = store = wasmtime.Store(linker.engine)
        store.set_limits(limits.memory_bytes, limits.table_elements, 1, _MOST_TABLES, 1)
        store.set_epoch_deadline(2**32)  # only constant expressions run here
        self.exports: dict[str, Any] = dict(linker.instantiate(store, module).exports(store))
        self._memory: wasmtime.Memory = self.exports["memory"]
        self._state = [self.exports[n] for n in self.exports if n.startswith(STATE_PREFIX)]
        self._first_tables = [runtime.entries(store, table) for table in self._tables]
        self._base = ctypes.addressof(self._memory.data_ptr(store).contents)  # it never moves
        self._size = 0

    @property
    def memory_bytes(self) -> int:
        return self._memory.data_len(self.store)

    def adopt(self, handle: int) -> None:
        self._handle = handle
        self.step = runtime.bind_call(self.store, self.exports["aici_mid_process"], handle)

    def check(self, pointer: int, size: int) -> int:
        """The range's address in this process."""
        if pointer + size > self._size:
            self._size = self.memory_bytes
            if pointer + size > self._size:
                raise Fault(
                    f"it passed {size:,} bytes at address {pointer:,}, outside its memory of "
                    f"{self._size:,}"
                )
        return self._base + pointer

    def read(self, pointer: int, size: int) -> bytes:
        return ctypes.string_at(self.check(pointer, size), size)

    def write(self, pointer: int, data: bytes) -> None:
        ctypes.memmove(self.check(pointer, len(data)), data, len(data))

    def take_log(self) -> str:
        log, self.log = self.log, bytearray()
        return log.decode(errors="replace")

    def fork(self, number: int) -> "Guest":
        child = Guest(*self._made_from)
        child.number, child.blobs = number, dict(self.blobs)
        child.adopt(self._handle)
        size = self.memory_bytes
        child._memory.grow(child.store, (size - child.memory_bytes) // PAGE_BYTES)
        ctypes.memmove(child.check(0, size), self.check(0, size), size)
        counterpart = self._counterparts(child)
        for own, theirs in zip(self._state, child._state, strict=True):
            if isinstance(own, wasmtime.Global) and own.type(self.store).mutable:
                if runtime.holds_function(self.store, own):
                    function = runtime.identity(self.store, own.value(self.store))
                    theirs.set_value(child.store, counterpart(function))
                else:
                    runtime.copy_global(self.store, own, child.store, theirs)
        for own, theirs, first in zip(self._tables, child._tables, self._first_tables, strict=True):
            entries = runtime.entries(self.store, own)
            theirs.grow(child.store, len(entries) - len(first), None)
            for index, entry in enumerate(entries):
                if index >= len(first) or entry != first[index]:
                    theirs.set(child.store, index, counterpart(entry))
        return child

    @property
    def _tables(self) -> list[wasmtime.Table]:
        return [each for each in self._state if isinstance(each, wasmtime.Table)]

    def _counterparts(self, child: "Guest") -> Callable[[int | None], object]:
        """A function belongs to one instance, and is known by where it first stood in a table."""
        places = {
            function: theirs
            for first, fresh in zip(self._first_tables, child._first_tables, strict=True)
            for function, theirs in zip(first, fresh, strict=True)
        }

        def counterpart(function: int | None) -> object:
            if function is None:
                return None
            if not (theirs := places.get(function)):
                raise Fault("it cannot fork while it holds a function that started in no table")
            return runtime.function_of(child.store, theirs)

        return counterpart
