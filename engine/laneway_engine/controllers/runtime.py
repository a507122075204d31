"""These helpers call wasmtime's C interface directly, where its Python classes do not serve.

The classes' calls cost ten times as much, and they cannot copy a vector or tell two functions
apart.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_size_t, c_uint32, c_void_p
from typing import Any

import wasmtime
from wasmtime import _ffi

from laneway_abi.processes.controllers import Limits

_c: Any = _ffi
_Callback = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, POINTER(c_uint32), c_size_t)
_VALUE_WORDS = ctypes.sizeof(_c.wasmtime_val_raw_t) // 4
_TYPES = {"i": wasmtime.ValType.i32, "I": wasmtime.ValType.i64}

Store = wasmtime.Store


def new_engine(limits: Limits) -> wasmtime.Engine:
    """Return a wasmtime engine that can interrupt a controller, with unneeded features off.

    Reference types stay on, since today's compilers use their encoding for indirect calls.
    """
    config = wasmtime.Config()
    config.epoch_interruption = True
    config.max_wasm_stack = limits.stack_bytes
    config.memory_may_move = False
    config.parallel_compilation = False  # the cores belong to the workers
    config.wasm_threads = config.wasm_tail_call = config.wasm_relaxed_simd = False
    config.wasm_memory64 = config.wasm_multi_memory = config.wasm_exceptions = False
    config.wasm_gc = config.wasm_function_references = config.wasm_component_model = False
    return wasmtime.Engine(config)


class Imports:
    """This holds a wasmtime linker of the Python functions that a controller may import.

    `link` fills it. The functions get unsigned 32-bit arguments. An exception in one traps the
    WebAssembly, and is kept in `raised`.
    """

    def __init__(self, engine: wasmtime.Engine) -> None:
        self.linker = wasmtime.Linker(engine)
        self.raised: BaseException | None = None
        self._callbacks: list[object] = []

    def define(
        self, module: str, name: str, signature: str, run: Callable[..., int | None]
    ) -> None:
        """Let a controller import the Python function `run` as `name` from `module`.

        A signature such as "iI:i" lists the parameters and then the results. An i is 32 bits. An I
        is 64 bits, of which `run` gets the low half.
        """
        parameters, results = signature.split(":")
        end = _VALUE_WORDS * len(parameters)

        def call(_data: int, _caller: int, values: Any, _count: int) -> int | None:
            """Call `run` with wasmtime's raw arguments, and return a trap if it raises, or None."""
            try:
                result = run(*values[:end][::_VALUE_WORDS])
                if results:
                    values[0] = result
            except BaseException as error:
                self.raised = error
                return ctypes.cast(_c.wasmtime_trap_new(b"host", 4), c_void_p).value
            return None

        self._callbacks.append(callback := _Callback(call))
        kind = wasmtime.FuncType(*([_TYPES[t]() for t in part] for part in (parameters, results)))
        _raise_if_error(
            _c.wasmtime_linker_define_func_unchecked(
                self.linker.ptr(),
                module.encode(),
                len(module),
                name.encode(),
                len(name),
                kind.ptr(),
                ctypes.cast(callback, _c.wasmtime_func_unchecked_callback_t),
                None,
                ctypes.CFUNCTYPE(None, c_void_p)(),
            )
        )


def _raise_if_error(error: Any) -> None:
    """Raise the error that a call of wasmtime's C interface returned, if it returned one."""
    if error:
        raise wasmtime.WasmtimeError._from_ptr(error)


def bind_call(store: Store, function: wasmtime.Func, argument: int) -> Callable[[], None]:
    """Return a callable that quickly calls a WebAssembly function with a fixed argument.

    The function must be known to take one i32 and return nothing, since nothing checks that. The
    callable raises wasmtime's Trap or WasmtimeError on failure.
    """
    value, trap = _c.wasmtime_val_raw_t(), POINTER(_c.wasm_trap_t)()
    arguments = store._context(), byref(function._func), byref(value), 1, byref(trap)

    def call() -> None:
        value.i32 = argument
        _raise_if_error(_c.wasmtime_func_call_unchecked(*arguments))
        if trap:
            raise wasmtime.Trap._from_ptr(trap)

    return call


def function_id(store: Store, reference: object) -> int | None:
    """Return the id of a WebAssembly function in its wasmtime store, or None for a non-function."""
    if not isinstance(reference, wasmtime.Func):
        return None
    return int(_c.wasmtime_func_to_raw(store._context(), byref(reference._func)))


def function_from_id(store: Store, raw_id: int) -> wasmtime.Func:
    """Return the WebAssembly function in a wasmtime store that has this `function_id`."""
    function = _c.wasmtime_func_t()
    _c.wasmtime_func_from_raw(store._context(), raw_id, byref(function))
    return wasmtime.Func._from_raw(function)


def table_function_ids(store: Store, table: wasmtime.Table) -> list[int | None]:
    """Return the `function_id` of each element of a WebAssembly table, or None for an empty one."""
    context, value, found = store._context(), _c.wasmtime_val_t(), []
    source, target, function = byref(table._table), byref(value), value.of.funcref
    for index in range(table.size(store)):
        _c.wasmtime_table_get(context, source, index, target)
        held = value.kind == _c.WASMTIME_FUNCREF.value and function.store_id
        found.append(_c.wasmtime_func_to_raw(context, byref(function)) if held else None)
    return found


def holds_function(store: Store, variable: wasmtime.Global) -> bool:
    """Return whether a WebAssembly global is of the type funcref."""
    return bool(_raw_value(store, variable).kind == _c.WASMTIME_FUNCREF.value)


def copy_global(
    store: Store, source: wasmtime.Global, into: Store, target: wasmtime.Global
) -> None:
    """Copy a WebAssembly global's value, bit for bit, to a global in another wasmtime store."""
    value = _raw_value(store, source)
    _raise_if_error(_c.wasmtime_global_set(into._context(), byref(target._global), byref(value)))


def _raw_value(store: Store, variable: wasmtime.Global) -> Any:
    """Return a WebAssembly global's value as the C struct `wasmtime_val_t`."""
    value = _c.wasmtime_val_t()
    _c.wasmtime_global_get(store._context(), byref(variable._global), byref(value))
    return value
