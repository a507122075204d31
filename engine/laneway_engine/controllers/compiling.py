"""An uploaded module is checked against the controller interface, and compiled."""

import resource
import threading
from collections.abc import Callable
from contextlib import suppress

import wasmtime

from laneway_abi.processes.controllers import Limits
from laneway_engine.controllers.fault import ControllerFault
from laneway_engine.controllers.linking import link
from laneway_engine.controllers.runtime import new_engine
from laneway_engine.controllers.sections import check_preamble, expose_state

_MEMORY_LIMIT_BYTES = 2 * 2**30
_FUNCTIONS = {  # how many i32 each takes and returns
    "aici_init": (0, 0),
    "aici_create": (0, 1),
    "aici_init_prompt": (1, 0),
    "aici_mid_process": (1, 0),
}


def compile_module(wasm: bytes, limits: Limits, give_up: Callable[[str], None]) -> bytes:
    """Compile a controller's WebAssembly to machine code, or raise ControllerFault if invalid.

    This also limits the process's memory. `give_up` is called at the time limit, and must end the
    process, since nothing else stops the compiler.
    """
    check_preamble(wasm)
    with suppress(ValueError):  # the limit is already lower
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))
    late = f"it did not compile within {limits.compile_s:g} s (--controller-compile-timeout)"
    timer = threading.Timer(limits.compile_s, give_up, [late])
    timer.start()
    engine = new_engine(limits)
    try:
        wasmtime.Module.validate(engine, wasm)
        module = wasmtime.Module(engine, expose_state(wasm))
        _check_interface(module)
        link(engine, lambda name: lambda: None).linker.instantiate_pre(module)
    except wasmtime.WasmtimeError as error:
        raise ControllerFault(" ".join(str(error).split())[:500]) from None
    finally:
        timer.cancel()
    return bytes(module.serialize())


def _check_interface(module: wasmtime.Module) -> None:
    """Raise ControllerFault unless a module exports `memory` and AICI 0.2's `aici_*` functions."""
    exports = {export.name: export.type for export in module.exports}
    imports = {wanted.name: wanted.type for wanted in module.imports}
    if "aici_pre_process" in exports or _has_type(imports.get("aici_host_return_logit_bias"), 1, 0):
        raise ControllerFault("it was built for AICI 0.1 or older; build it for 0.2 or newer")
    if not isinstance(exports.get("memory"), wasmtime.MemoryType):
        raise ControllerFault("it does not export its memory as `memory`")
    for name, (parameters, results) in _FUNCTIONS.items():
        if not _has_type(exports.get(name), parameters, results):
            shape = f"({'i32' * parameters}) -> ({'i32' * results})"
            raise ControllerFault(f"it does not export a function {name} of type {shape}")


def _has_type(kind: object, parameters: int, results: int) -> bool:
    """Return whether `kind` is the type of a function with that many i32 parameters and results."""
    i32 = wasmtime.ValType.i32()
    return (
        isinstance(kind, wasmtime.FuncType)
        and kind.params == [i32] * parameters
        and kind.results == [i32] * results
    )
