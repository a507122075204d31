"""These tables list every function that a guest may import."""

from collections.abc import Callable

import wasmtime

from laneway_engine.controllers.runtime import Imports

BAD_DESCRIPTOR = 8

_HOST_PREFIX, _WASI = "aici_host_", "wasi_snapshot_preview1"
# Each function's signature, as `Imports.define` reads it.
_HOST = {
    "read_blob": "iii:i",
    "module_arg": ":i",
    "tokenize": "ii:i",
    "tokens": ":i",
    "process_arg": ":i",
    "storage_cmd": "ii:i",
    "token_trie": ":i",
    "return_logit_bias": "i:i",
    "return_process_result": "ii:",
    "self_seq_id": ":i",
    "eos_token": ":i",
    "get_config": "ii:i",
    "stop": ":",
}
_WASI_IMPLEMENTED = {
    "fd_write": "iiii:i",
    "fd_fdstat_get": "ii:i",
    "clock_time_get": "iIi:i",
    "args_sizes_get": "ii:i",
    "environ_sizes_get": "ii:i",
    "proc_exit": "i:",
}
# The rest give only their parameters, since each returns an error number.
_WASI_NO_OPS = {"random_get": "ii", "args_get": "ii", "sched_yield": "", "fd_sync": "i"}
_WASI_REFUSED = {
    "environ_get": "ii",
    "poll_oneoff": "iiii",
    "fd_close": "i",
    "fd_read": "iiii",
    "fd_readdir": "iiiIi",
    "fd_seek": "iIii",
    "fd_filestat_get": "ii",
    "fd_filestat_set_size": "iI",
    "fd_prestat_get": "ii",
    "fd_prestat_dir_name": "iii",
    "path_open": "iiiiiIIii",
    "path_link": "iiiiiii",
    "path_readlink": "iiiiii",
    "path_rename": "iiiiii",
    "path_unlink_file": "iii",
    "path_create_directory": "iii",
    "path_remove_directory": "iii",
    "path_filestat_get": "iiiii",
    "path_filestat_set_times": "iiiiIIi",
    # The rest of WASI, which AICI's host lacks and a C library may name all the same:
    "clock_res_get": "ii",
    "fd_advise": "iIIi",
    "fd_allocate": "iII",
    "fd_datasync": "i",
    "fd_fdstat_set_flags": "ii",
    "fd_fdstat_set_rights": "iII",
    "fd_filestat_set_times": "iIIi",
    "fd_pread": "iiiIi",
    "fd_pwrite": "iiiIi",
    "fd_renumber": "ii",
    "fd_tell": "ii",
    "path_symlink": "iiiii",
    "sock_accept": "iii",
    "sock_recv": "iiiiii",
    "sock_send": "iiiii",
    "sock_shutdown": "ii",
}


def link(engine: wasmtime.Engine, find: Callable[[str], Callable[..., int | None]]) -> Imports:
    """Return an `Imports` with every `aici_host_*` and WASI function that a controller may use.

    `find` maps the name of each one that does real work to its Python function. The other WASI
    functions do nothing, or return `BAD_DESCRIPTOR`.
    """
    imports = Imports(engine)
    for name, signature in _HOST.items():
        imports.define("env", _HOST_PREFIX + name, signature, find(name))
    for name, signature in _WASI_IMPLEMENTED.items():
        imports.define(_WASI, name, signature, find(name))
    for name, parameters in _WASI_NO_OPS.items():
        imports.define(_WASI, name, f"{parameters}:i", lambda *_: 0)
    for name, parameters in _WASI_REFUSED.items():
        imports.define(_WASI, name, f"{parameters}:i", lambda *_: BAD_DESCRIPTOR)
    return imports
