"""A guest is one running copy of a controller. Each branch of a request has its own."""

import ctypes
from collections.abc import Callable
from typing import Any

import wasmtime

from laneway_abi.processes.controllers import Limits
from laneway_engine.controllers import runtime
from laneway_engine.controllers.fault import ControllerFault
from laneway_engine.controllers.sections import STATE_PREFIX

UNNUMBERED = 424242  # a guest's sequence id until its first step
PAGE_BYTES = 2**16
_MOST_TABLES = 2


class Guest:
    """A guest is one instance of a controller's WebAssembly module, with its own memory.

    It also holds the instance's log, and the masks and result of its latest call. `GuestRunner`
    keeps one for each branch, which is one of the replies that a controller explores side by side.
    """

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
        self._first_tables = [runtime.table_function_ids(store, table) for table in self._tables]
        self._base = ctypes.addressof(self._memory.data_ptr(store).contents)  # it never moves
        self._size = 0

    @property
    def memory_bytes(self) -> int:
        """Return the present size of the controller's WebAssembly memory."""
        return self._memory.data_len(self.store)

    def bind_step(self, handle: int) -> None:
        """Make `self.step` call the controller's `aici_mid_process` on `aici_create`'s handle."""
        self._handle = handle
        self.step = runtime.bind_call(self.store, self.exports["aici_mid_process"], handle)

    def checked_address(self, pointer: int, size: int) -> int:
        """Return this process's address for `size` bytes at `pointer` in WebAssembly memory.

        Raise ControllerFault if they reach outside that memory.
        """
        if pointer + size > self._size:
            self._size = self.memory_bytes
            if pointer + size > self._size:
                raise ControllerFault(
                    f"it passed {size:,} bytes at address {pointer:,}, outside its memory of "
                    f"{self._size:,}"
                )
        return self._base + pointer

    def read(self, pointer: int, size: int) -> bytes:
        """Return bytes of the controller's memory, or raise ControllerFault if out of bounds."""
        return ctypes.string_at(self.checked_address(pointer, size), size)

    def write(self, pointer: int, data: bytes) -> None:
        """Copy bytes into the controller's memory, or raise ControllerFault if out of bounds."""
        ctypes.memmove(self.checked_address(pointer, len(data)), data, len(data))

    def take_log(self) -> str:
        """Return the controller's standard output and error since the last call, and clear it."""
        log, self.log = self.log, bytearray()
        return log.decode(errors="replace")

    def fork(self, number: int) -> "Guest":
        """Return a new WebAssembly instance with a copy of this one's memory, globals and tables.

        `number` identifies the copy's branch of the request.
        """
        child = Guest(*self._made_from)
        child.number, child.blobs = number, dict(self.blobs)
        child.bind_step(self._handle)
        size = self.memory_bytes
        child._memory.grow(child.store, (size - child.memory_bytes) // PAGE_BYTES)
        ctypes.memmove(child.checked_address(0, size), self.checked_address(0, size), size)
        counterpart = self._function_mapper(child)
        for own, theirs in zip(self._state, child._state, strict=True):
            if isinstance(own, wasmtime.Global) and own.type(self.store).mutable:
                if runtime.holds_function(self.store, own):
                    function = runtime.function_id(self.store, own.value(self.store))
                    theirs.set_value(child.store, counterpart(function))
                else:
                    runtime.copy_global(self.store, own, child.store, theirs)
        for own, theirs, first in zip(self._tables, child._tables, self._first_tables, strict=True):
            entries = runtime.table_function_ids(self.store, own)
            theirs.grow(child.store, len(entries) - len(first), None)
            for index, entry in enumerate(entries):
                if index >= len(first) or entry != first[index]:
                    theirs.set(child.store, index, counterpart(entry))
        return child

    @property
    def _tables(self) -> list[wasmtime.Table]:
        """Return this controller instance's WebAssembly tables."""
        return [each for each in self._state if isinstance(each, wasmtime.Table)]

    def _function_mapper(self, child: "Guest") -> Callable[[int | None], object]:
        """Return a function that maps this instance's function ids to the forked `child`'s.

        A WebAssembly function belongs to one instance, so it is matched by where it first stood in
        a table.
        """
        places = {
            function: theirs
            for first, fresh in zip(self._first_tables, child._first_tables, strict=True)
            for function, theirs in zip(first, fresh, strict=True)
        }

        def counterpart(function: int | None) -> object:
            """Return the forked instance's copy of the function with this id, or None for None.

            Raise ControllerFault if the function was in no table at the start.
            """
            if function is None:
                return None
            if not (theirs := places.get(function)):
                raise ControllerFault(
                    "it cannot fork while it holds a function that started in no table"
                )
            return runtime.function_from_id(child.store, theirs)

        return counterpart
